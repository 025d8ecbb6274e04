import atexit
import os
import shutil
import tempfile
from importlib.util import find_spec

import pytest

# The compiler's tests also run on machines that have a GPU but not the site's packages.
collect_ignore = [] if find_spec("pytest_django") else ["tasks", "webapp", "browser", "deployment", "release"]

# Tests neither wait for the user's own tuning nor start from its remembered schedules.
os.environ["TUNEYARD_CACHE"] = "off"
os.environ["TUNEYARD_LOCKS"] = tempfile.mkdtemp(prefix="tuneyard-locks-")
atexit.register(shutil.rmtree, os.environ["TUNEYARD_LOCKS"], ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One process runs a whole file, or a whole folder whose files share a slow fixture."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        folder = item.path.parent.name
        group = folder if folder in ("browser", "release", "webapp") else f"{folder}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
