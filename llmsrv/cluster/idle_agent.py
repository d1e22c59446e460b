"""Takes the place of Ray's two agents, as a program. A raylet ends unless it has a process for each."""

import os
import time

if __name__ == "__main__":
    raylet = os.getppid()
    while os.getppid() == raylet:
        time.sleep(1)
