pytest_plugins = [
    "tests.support.databases",
    "tests.support.processes",
    "tests.support.proxy",
    "tests.support.nodes",
]
