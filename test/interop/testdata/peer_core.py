"""A RoCE core with constants in place of a connection manager, made of scapy's layers.

It has no IP address and so answers no ARP. Each line of its input names a function to run
against gorxe peer, after which it prints "done". The numbers match peer_test.go.
"""
import socket
import struct
import sys

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Dot1Q, Ether
from scapy.packet import Raw

INTERFACE, PEER_MAC, OWN_IP, PEER_IP = sys.argv[1:]
OWN_QPN, PEER_QPN, OWN_PSN, PEER_PSN = 0x22, 0x11, 0xFFFFFE, 0x100
RKEY, VA, QKEY, MTU = 0x42, 0x10000, 0x5555, 256
RC, UC, UD = 0x00, 0x20, 0x60
(SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_LAST_IMM, SEND_ONLY, SEND_ONLY_IMM,
 WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST, WRITE_LAST_IMM, WRITE_ONLY, WRITE_ONLY_IMM,
 READ, READ_FIRST, READ_MIDDLE, READ_LAST, READ_ONLY, ACK, ATOMIC_ACK, COMPARE_SWAP, FETCH_ADD) = range(21)
COUNTER = bytes(i % 256 for i in range(600))
IMM = struct.pack("!I", 0xC0FFEE)

wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(0x0800))
wire.bind((INTERFACE, 0x0800))
wire.settimeout(60)
OWN_MAC = wire.getsockname()[4].hex(":")


def equal(got, want):
    assert got == want, f"got {got!r}, want {want!r}"


def build(opcode, psn, headers=b"", data=b"", ether={}, ip={}, udp={}, **bth):
    pad = -len(data) % 4
    bth = dict(opcode=opcode, psn=psn % 2**24, dqpn=PEER_QPN, padcount=pad) | bth
    return (Ether(**dict(src=OWN_MAC, dst=PEER_MAC) | ether) / IP(**dict(src=OWN_IP, dst=PEER_IP, flags="DF", id=psn % 99) | ip)
            / UDP(**dict(sport=0xC001, dport=4791, chksum=0) | udp) / BTH(**bth) / Raw(headers + data + bytes(pad)))


def send(*args, **fields):
    wire.send(bytes(build(*args, **fields)))


def receive(opcode, psn):
    """Returns what follows the next packet's BTH, without the padding."""
    while BTH not in (frame := Ether(wire.recv(65536))) or frame[IP].proto != 17:
        pass
    bth, icrc = frame[BTH], bytes(frame)[-4:]
    equal((frame.dst, frame[IP].tos, frame[UDP].chksum), (OWN_MAC, 26 << 2, 0))
    equal((bth.opcode, bth.dqpn, bth.psn), (opcode, OWN_QPN, psn % 2**24))
    equal(icrc, bth.compute_icrc(None))
    body = bytes(bth.payload)
    return body[:len(body) - bth.padcount]


def reth(offset, length, rkey=RKEY):
    return struct.pack("!QII", VA + offset, rkey, length)


def aeth(msn, syndrome=0x1F):
    return struct.pack("!I", syndrome << 24 | msn)


def messages(service):
    """Yields the packets of each message that the core sends, or expects when gorxe makes the requests."""
    thirds = [COUNTER[:MTU], COUNTER[MTU:2 * MTU], COUNTER[2 * MTU:]]
    if service == UD:
        yield [(SEND_ONLY, b"", COUNTER[:MTU - 1])]
        yield [(SEND_ONLY_IMM, IMM, COUNTER[:MTU - 1])]
        return
    yield zip((SEND_FIRST, SEND_MIDDLE, SEND_LAST), (b"", b"", b""), thirds)
    yield zip((SEND_FIRST, SEND_MIDDLE, SEND_LAST_IMM), (b"", b"", IMM), thirds)
    yield zip((WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST), (reth(8, 600), b"", b""), thirds)
    yield zip((WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST_IMM), (reth(8, 600), b"", IMM), thirds)


def request(service):
    psn, msn = OWN_PSN, 0
    deth = struct.pack("!II", QKEY, OWN_QPN) if service == UD else b""
    for message in messages(service):
        for opcode, headers, data in message:
            send(service | opcode, psn, deth + headers, data, ackreq=service == RC and len(data) < MTU)
            psn += 1
        if service == RC:
            equal(receive(ACK, psn - 1), aeth(msn := msn + 1))
    if service != RC:
        return
    send(READ, psn, reth(8, 600))
    equal(receive(READ_FIRST, psn)[4:] + receive(READ_MIDDLE, psn + 1) + receive(READ_LAST, psn + 2)[4:], COUNTER)
    filled = int.from_bytes(b"gorxe-mr", sys.byteorder)
    send(FETCH_ADD, psn + 3, struct.pack("!QIQQ", VA, RKEY, 5, 0))
    equal(receive(ATOMIC_ACK, psn + 3), aeth(6) + struct.pack("!Q", filled))
    send(COMPARE_SWAP, psn + 4, struct.pack("!QIQQ", VA, RKEY, 0x7777777777777777, filled + 5))
    equal(receive(ATOMIC_ACK, psn + 4), aeth(7) + struct.pack("!Q", filled + 5))


def respond(service):
    psn, msn = PEER_PSN, 0
    deth = struct.pack("!II", QKEY, PEER_QPN) if service == UD else b""
    for message in messages(service):
        for opcode, headers, data in message:
            equal(receive(service | opcode, psn), deth + headers + data)
            psn += 1
        if service == RC:
            send(ACK, psn - 1, aeth(msn := msn + 1))
    if service != RC:
        return
    equal(receive(READ, psn), reth(8, 600))
    send(READ_FIRST, psn, aeth(5), COUNTER[:MTU])
    send(READ_MIDDLE, psn + 1, b"", COUNTER[MTU:2 * MTU])
    send(READ_LAST, psn + 2, aeth(5), COUNTER[2 * MTU:])
    equal(receive(FETCH_ADD, psn + 3)[:20], struct.pack("!QIQ", VA + 8, RKEY, 5))
    send(ATOMIC_ACK, psn + 3, aeth(6) + struct.pack("!Q", 0xABC))
    equal(receive(COMPARE_SWAP, psn + 4), struct.pack("!QIQQ", VA + 8, RKEY, 9, 7))
    send(ATOMIC_ACK, psn + 4, aeth(7) + struct.pack("!Q", 0xDEF))


def mistakes(_):
    """Sends one WRITE wrongly in each way that peer_test.go lists, and then rightly."""
    def write(psn=OWN_PSN, headers=reth(0, 8), **fields):
        return build(WRITE_ONLY, psn, headers, COUNTER[:8], ackreq=1, **fields)

    good, tagged = bytes(write()), write()
    for frame in (
        write(ether=dict(dst="02:00:00:00:00:99")), write(ether=dict(dst="ff:ff:ff:ff:ff:ff")),
        Ether(src=OWN_MAC, dst=PEER_MAC) / Dot1Q(vlan=100) / tagged[IP],
        write(ip=dict(dst="192.0.2.77")), write(ip=dict(chksum=0x1234)), write(ip=dict(len=64)),
        write(udp=dict(len=44)), write(udp=dict(dport=0xB712)),
        good[:-4] + good[:-5:-1], write(version=2), write(pkey=0), write(dqpn=PEER_QPN << 16),
        write(ip=dict(src="192.0.2.66")), write(psn=OWN_PSN + 1),
        write(headers=reth(0, 8, RKEY << 24)), write(headers=reth(4092, 8)), write(headers=reth(0, 12)),
        good,
    ):
        wire.send(bytes(frame))
    for syndrome in 0x60, 0x62, 0x62, 0x61:
        equal(receive(ACK, OWN_PSN), aeth(0, syndrome))
    equal(receive(ACK, OWN_PSN), aeth(1))


print("done", flush=True)
for line in sys.stdin:
    function, service = line.upper().split()
    globals()[function.lower()](globals()[service])
    print("done", flush=True)
