import gc

pytest_plugins = [
    "tests.support.databases",
    "tests.support.processes",
    "tests.support.proxy",
    "tests.support.nodes",
]


def pytest_collection_finish():
    """The imported modules and the collected tests stay to the end, so the garbage collector need not visit them."""
    gc.freeze()
