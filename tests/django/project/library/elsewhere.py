"""A module that nothing imports when Django starts."""

from library.api import task


@task
def hidden(number):
    return -number
