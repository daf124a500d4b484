"""Carries the owner, group, mode and POSIX ACL of a local file over to its replacement."""

import errno
import os
import stat
from collections.abc import Collection
from contextlib import suppress
from functools import partial, reduce
from operator import and_
from typing import IO, NamedTuple

_ACL_ATTRIBUTE = "system.posix_acl_access"
_NO_ACL_ERRORS = (errno.ENODATA, errno.ENOTSUP)


class Permissions(NamedTuple):
    mode: int
    owner_id: int
    group_id: int
    acl: bytes | None


def read_permissions(path: str) -> Permissions | None:
    """Return None if `path` does not exist. Symbolic links are followed."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return Permissions(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, _read_acl(path))


def intersect_permissions(permissions: Collection[Permissions]) -> Permissions | None:
    """Return permissions that grant no access that any of `permissions` denies, or None if there are none."""
    if not permissions:
        return None
    first = next(iter(permissions))
    mode = reduce(and_, (item.mode for item in permissions))
    if all((item.group_id, item.acl) == (first.group_id, first.acl) for item in permissions):
        return first._replace(mode=mode)
    return first._replace(mode=mode & stat.S_IRWXU, acl=None)


def create_file(path: str, permissions: Permissions) -> IO[bytes]:
    """Open a new file for writing. No other user can open it before it has `permissions`."""
    stream = open(path, "xb", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    try:
        apply_permissions(path, permissions)
    except BaseException:
        stream.close()
        raise
    return stream


def apply_permissions(path: str, permissions: Permissions) -> None:
    """Set the permissions of `path`. If this user cannot set the group, the actual group gains no access."""
    mode, acl = permissions.mode, permissions.acl
    status = os.stat(path)
    if status.st_gid != permissions.group_id:
        try:
            os.chown(path, -1, permissions.group_id)
        except OSError:
            common_bits = 0 if acl else mode >> 3 & mode & stat.S_IRWXO
            mode, acl = mode & stat.S_IRWXU | common_bits << 3 | common_bits, None
    if acl is not None:
        os.setxattr(path, _ACL_ATTRIBUTE, acl)
    elif _read_acl(path) is not None:  # Inherited from the directory's default ACL.
        os.removexattr(path, _ACL_ATTRIBUTE)
    os.chmod(path, mode)
    if status.st_uid != permissions.owner_id:
        with suppress(OSError):  # Only a privileged process can change the owner.
            os.chown(path, permissions.owner_id, -1)


def _read_acl(path: str) -> bytes | None:
    try:
        return os.getxattr(path, _ACL_ATTRIBUTE) if hasattr(os, "getxattr") else None
    except OSError as error:
        if error.errno in _NO_ACL_ERRORS:
            return None
        raise
