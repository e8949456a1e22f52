"""confined.py HOST PROGRAM...: runs the program with only the rights that it would have on that kind of host."""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE, LANDLOCK = {"x86_64": 272, "aarch64": 97}[platform.machine()], 444
REFUSED_CALLS = {"unprivileged": [], "container": [UNSHARE], "old container": [UNSHARE, LANDLOCK]}
PR_CAPBSET_DROP, CAP_SYS_ADMIN, PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 24, 21, 38, 22, 2
LOAD, JUMP_IF_EQUAL, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 | errno.EPERM

host, *program = sys.argv[1:]
steps = [(LOAD, 0, 0, 0)]
for number in REFUSED_CALLS[host]:
    steps += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL)]
steps.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))

libc = ctypes.CDLL(None)
libc.prctl(PR_CAPBSET_DROP, CAP_SYS_ADMIN, 0, 0, 0)  # fails for a user who never had it
assert libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
os.execv(program[0], program)
