"""The `llmsrv` command's entry point."""

import sys


def main() -> None:
    try:
        from llmsrv.cli import main as command  # imports take long enough to be interrupted

        command.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
