"""Records every packet of some of the test machines, loopback included. As a program, it is one machine's recorder."""

import pickle
import signal
import socket
import struct
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

_ALL_PROTOCOLS, _IPV4, _IPV6 = 0x0003, 0x0800, 0x86DD
_SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 33, 263, 6
_RECORD = struct.Struct("<HI")


def encodings_of(ids):
    """Gives each run of 8 ids as arrays, msgpack, pickle and JSON would hold it."""
    runs = [ids[at : at + 8] for at in range(len(ids) - 7)]
    return {
        "ids as int32": [np.array(run, "<i4").tobytes() for run in runs],
        "ids as int64": [np.array(run, "<i8").tobytes() for run in runs],
        "ids as msgpack": [b"".join(map(msgspec.msgpack.encode, run)) for run in runs],
        "ids as a pickle": [b"".join(pickle.dumps(each, 2)[2:-1] for each in run) for run in runs],
        "ids as JSON": [msgspec.json.encode(run)[1:-1] for run in runs],
    }


@dataclass
class Traffic:
    streams: dict[tuple[str, int, str, int, int], bytes]  # each direction of each TCP connection, put in order
    datagrams: list[bytes]  # UDP

    def found(self, secrets):
        """Gives the names of those for which any of the byte strings was sent."""
        everything = b"".join([*self.streams.values(), *self.datagrams])
        return [name for name, forms in secrets.items() if any(form in everything for form in forms)]


class Capture:
    def __init__(self, network, addresses):
        self._recorders = {}
        for address in addresses:
            path = network.home(address) / "packets"
            self._recorders[path] = network.start(address, sys.executable, "-P", __file__, path)
        for recorder in self._recorders.values():
            recorder.says("recording")

    def stop(self):
        segments, datagrams = defaultdict(dict), []
        for machine, (path, recorder) in enumerate(self._recorders.items()):
            recorder.process.terminate()
            recorder.says("dropped 0 packets")
            for protocol, source, target, data in _ip_packets(path.read_bytes()):
                if protocol == socket.IPPROTO_UDP:
                    datagrams.append(data)
                elif protocol == socket.IPPROTO_TCP and (payload := data[4 * (data[12] >> 4) :]):
                    source_port, target_port, number = struct.unpack_from(">HHI", data)
                    stream = segments[source, source_port, target, target_port, machine]
                    stream[number] = max(stream.get(number, b""), payload, key=len)
        return Traffic({ends: _in_order(stream) for ends, stream in segments.items()}, datagrams)


def _ip_packets(records):
    at = 0
    while at < len(records):
        kind, length = _RECORD.unpack_from(records, at)
        at += _RECORD.size + length
        packet = records[at - length : at]
        if kind == _IPV4:
            source, target = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
            yield packet[9], source, target, packet[4 * (packet[0] & 15) :]
        elif kind == _IPV6:
            yield packet[6], packet[8:24].hex(), packet[24:40].hex(), packet[40:]


def _in_order(segments):
    first, stream = next(iter(segments)), bytearray()
    for offset, payload in sorted(((number - first) % 2**32, payload) for number, payload in segments.items()):
        stream[offset : offset + len(payload)] = payload
    return bytes(stream)


def _record(path):
    stopping = []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ALL_PROTOCOLS)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
        tap.settimeout(0.1)
        print("recording", flush=True)
        with path.open("wb") as file:
            while True:
                try:
                    packet, (_, kind, *_) = tap.recvfrom(1 << 18)
                    file.write(_RECORD.pack(kind, len(packet)) + packet)
                except TimeoutError:
                    if stopping:
                        break
        _, dropped = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
    print(f"dropped {dropped} packets")


if __name__ == "__main__":
    _record(Path(sys.argv[1]))
