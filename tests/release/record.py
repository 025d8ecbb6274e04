"""Records what users hold from a release, into a folder beside this file. The tests then run for that folder too.

    git worktree add /tmp/release TAG
    python -m tests.release.record /tmp/release NAME

It takes a few minutes, and needs the release's packages, a CPU with AVX2, a C compiler, PostgreSQL and Redis.

commands.tar.xz   uploads, schedules, a cache, an artifact and a C program
sqlite.tar.xz     a data folder
postgres.tar.xz   a dump, and a data folder with the file store

In each, held.json has what the release answered.
"""

import argparse
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.release.recording import commands, privacy, site, uploads
from tests.release.recording.checkout import Checkout

PARTS = ("commands", "sqlite", "postgres")


def record(checkout, part, archive):
    """Returns the places where the archive may name this machine."""
    with tempfile.TemporaryDirectory(prefix="tuneyard-release-") as name:
        scratch, folder = Path(name), Path(name, "held")
        folder.mkdir()
        places = {scratch: "/scratch", sys.prefix: "/venv", checkout.path: "/tuneyard", sys.base_prefix: "/python"}
        if part == "commands":
            uploads.write(folder / "uploads")
            commands.record(checkout, folder, scratch)
        else:
            uploads.write(scratch / "uploads")
            private = {f"{path}/": f"{public}/" for path, public in places.items()}
            site.record(checkout, part, scratch / "uploads", folder, scratch, private)
        pack(folder, archive)
        paths = [sys.prefix, str(checkout.path), f"{Path.home()}/", f"{tempfile.gettempdir()}/"]
        return list(privacy.leaks(folder, paths))


def pack(folder, path):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        return member

    with tarfile.open(path, "w:xz", preset=9) as archive:
        for entry in sorted(folder.iterdir()):
            archive.add(entry, entry.name, filter=anonymous)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a checkout of the release")
    parser.add_argument("name", help="its version or commit, which names the folder")
    parser.add_argument("--part", choices=PARTS, action="append", help="by default, all that are missing")
    args = parser.parse_args()
    checkout, out = Checkout(args.checkout.resolve()), Path(__file__).with_name(args.name)
    out.mkdir(exist_ok=True)
    for part in args.part or PARTS:
        archive = out / f"{part}.tar.xz"
        if archive.exists():
            print(f"Kept {archive}: a release is recorded once")
        elif found := record(checkout, part, archive):
            sys.exit("\n".join([f"Read these before you commit {archive}. They may name this machine:", *found]))
        else:
            print(f"Wrote {archive}: {archive.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
