"""`overwrite=True` grants no new access, and writes through symbolic links."""

import errno
import os
import stat
import struct
from pathlib import Path

import pytest

import tfrex

pytestmark = pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs Linux")

ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
# user::rw- user:1234:r-- group::--- mask::r-- other::---
ACL_ENTRIES = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ACL_ENTRIES)


def set_acl(path, attribute=ACCESS_ACL):
    try:
        os.setxattr(path, attribute, ACL)
    except OSError:
        pytest.skip("the file system has no POSIX ACLs")


def set_other_group(path):
    group_ids = [4321] if os.geteuid() == 0 else [group for group in os.getgroups() if group != os.getegid()]
    if not group_ids:
        pytest.skip("the user has only one group")
    os.chown(path, -1, group_ids[0])
    return group_ids[0]


def get_modes(paths):
    return [stat.S_IMODE(os.stat(path).st_mode) for path in paths]


def write_values(path, values, **options):
    return tfrex.write(path, {"n": values}, overwrite=True, **options).paths


def read_values(source):
    return [row["n"] for row in tfrex.open(source)]


def test_acl_is_preserved_and_given_to_the_sidecar(tmp_path):
    set_acl(*write_values(tmp_path / "t", [1]))
    write_values(tmp_path / "t", [2], sidecar=True)
    assert [os.getxattr(tmp_path / name, ACCESS_ACL) for name in ("t", ".t.tfrex-index")] == [ACL, ACL]


def test_default_acl_of_the_directory_is_not_added(tmp_path):
    write_values(tmp_path / "t", [1])
    set_acl(tmp_path, DEFAULT_ACL)
    assert ACCESS_ACL not in os.listxattr(*write_values(tmp_path / "t", [2]))


def test_group_is_preserved(tmp_path):
    group_id = set_other_group(*write_values(tmp_path / "t", [1]))
    assert os.stat(*write_values(tmp_path / "t", [2])).st_gid == group_id


def test_group_access_is_removed_if_the_group_cannot_be_set(tmp_path, monkeypatch):
    set_other_group(*write_values(tmp_path / "t", [1]))
    os.chmod(tmp_path / "t", 0o640)

    def refuse_chown(*arguments):
        raise PermissionError(errno.EPERM, "not a member of the group")

    monkeypatch.setattr(os, "chown", refuse_chown)
    assert get_modes(write_values(tmp_path / "t", [2])) == [0o600]


@pytest.mark.parametrize(("shard_count", "expected"), [(3, [0o664, 0o640, 0o644]), (2, [0o640, 0o640])])
def test_shard_has_its_old_mode_or_the_common_one(tmp_path, shard_count, expected):
    for path, mode in zip(write_values(tmp_path / "t", [1, 2, 3], shards=3), [0o664, 0o640, 0o644], strict=True):
        os.chmod(path, mode)
    assert get_modes(write_values(tmp_path / "t", [4, 5, 6], shards=shard_count)) == expected


@pytest.mark.parametrize("shard_count", [None, 2])
@pytest.mark.parametrize("is_cross_device", [False, True])
def test_symlink_target_is_replaced(tmp_path, shard_count, is_cross_device, monkeypatch):
    targets = list(map(Path, write_values(tmp_path / "store" / "t", [1, 2], shards=shard_count, sidecar=True)))
    (tmp_path / "links").mkdir()
    for target in targets:
        (tmp_path / "links" / target.name).symlink_to(f"../store/{target.name}")
    replace = os.replace

    def replace_within_directory(source, target):
        if is_cross_device and os.path.dirname(source) != os.path.dirname(target):
            raise OSError(errno.EXDEV, "cross-device link")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_within_directory)
    write_values(tmp_path / "links" / "t", [3, 4], shards=shard_count)
    assert read_values(tmp_path / "store") == [3, 4]
    assert sorted((tmp_path / "store").iterdir()) == targets
    assert [path.is_symlink() for path in (tmp_path / "links").iterdir()] == [True] * len(targets)


def test_symlink_that_would_be_deleted_is_rejected(tmp_path):
    (tmp_path / "t").symlink_to(*write_values(tmp_path / "store" / "t", [1]))
    with pytest.raises(FileExistsError, match="symbolic link"):
        write_values(tmp_path / "t", [2, 3], shards=2)
    assert sorted(os.listdir(tmp_path)) == ["store", "t"] and read_values(tmp_path / "t") == [1]
