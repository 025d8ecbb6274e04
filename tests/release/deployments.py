"""A site's database and files on SQLite or PostgreSQL, and the way to save and restore them."""

import re
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

from tests.deployment import backends
from tests.server import environment

NODE = "workshop"
POOL = "cpu-recorded-00000000"  # No CPU's, so the tests take the same path on the one that made the recording.


class Embedded:
    def __init__(self, folder):
        self.file = folder / "data/tuneyard.sqlite3"
        self.variables = {"TUNEYARD_NODE_NAME": NODE}

    def sql(self, statement, *values):
        with closing(sqlite3.connect(self.file, timeout=60, isolation_level=None)) as connection:
            return connection.execute(statement.replace("%s", "?"), values).fetchall()

    def text_columns(self):
        return self.sql(
            "SELECT t.name, c.name, 'text' FROM sqlite_master t, pragma_table_info(t.name) c"
            " WHERE t.type = 'table' AND (lower(c.type) = 'text' OR c.type LIKE 'varchar%')"
        )

    def save(self):
        self.sql("VACUUM")  # Free pages keep what was overwritten.

    def restore(self):
        """The data folder is all there is."""


class Shared:
    def __init__(self, folder, database_url, broker_url):
        self.dump, self.url = folder / "dump.sql", database_url
        self.variables = {
            "TUNEYARD_NODE_NAME": NODE,
            "TUNEYARD_DATABASE_URL": database_url,
            "TUNEYARD_BROKER_URL": broker_url,
            "TUNEYARD_STORAGE_URL": (folder / "data/files").as_uri(),
        }

    def sql(self, statement, *values):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else []

    def text_columns(self):
        return self.sql(
            "SELECT table_name, column_name, udt_name FROM information_schema.columns"
            " WHERE table_schema = 'public' AND udt_name IN ('text', 'varchar', 'jsonb')"
        )

    def save(self):
        program = backends.program("pg_dump", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
        command = [program, "--inserts", "--no-owner", "--no-privileges", self.url]
        text = subprocess.run(command, env=environment(), check=True, capture_output=True, text=True).stdout
        # Without psql's own commands and the settings that only some versions know, any server reads it.
        self.dump.write_text(re.sub(r"(?m)^(\\(un)?restrict \w+|SET \w+_timeout = 0;)\n", "", text))

    def restore(self):
        self.sql(self.dump.read_text())


@contextmanager
def deployment(database, folder, scratch):
    """For a site whose data folder is `folder/data`."""
    if database == "sqlite":
        yield Embedded(folder)
    else:
        with backends.postgres() as url, backends.redis(scratch) as redis:
            yield Shared(folder, url, redis.url)


def move_to_pool(store, pool):
    """As if a CPU of this pool had timed every run."""
    for table in ("tasks_run", "tasks_device", "tasks_remembered"):
        store.sql(f"UPDATE {table} SET pool = %s WHERE pool <> ''", pool)
