import io
import subprocess
import zipfile

import pytest

from tests.support.processes import PROJECT

RELEASE_0_1 = "862a850"

pytest.register_assert_rewrite("tests.upgrade.cases")


@pytest.fixture(scope="session")
def version_1(tmp_path_factory):
    """The folder that holds the `bikesched` package of release 0.1 (schema version 1), taken from git's history.

    Use it as a process's PYTHONPATH and as its working directory, which `-m` and `-c` search first.
    """
    archive = subprocess.check_output(["git", "archive", "--format=zip", RELEASE_0_1, "bikesched"], cwd=PROJECT)
    folder = tmp_path_factory.mktemp("version_1")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return folder
