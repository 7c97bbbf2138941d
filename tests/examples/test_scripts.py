"""Each example runs as a script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
PRINTS = {
    "approval": "the expense is approved",
    "chat_messages": "created: True, then False; pushed: ['Leaving at nine']",
    "cinema_tickets": "['ticket for F7', 'ticket for F8']",
    "dead_letters": "filed call-partner: ConnectionError",
    "fan_out": "'small/5.jpg'] skipped=[]",
    "nightly_report": "Asia/Tokyo is due at",
    "rate_limit": "sent 'code 0' on attempt 1",
    "shared_workers": "corner-shop is done while megacorp still waits",
    "subscription": "the subscription is cancelled",
    "taxi_booking": "driven by TX-42",
    "tenant_sync": "tenant-2 is synced up to version 3",
    "token_budget": "a summary of report 0, on attempt 1",
    "two_nodes": "tick 4 ran on",
    "webhook_fallback": "the payment is paid",
}


def run(name, **environment):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=60)


@pytest.mark.parametrize("name", PRINTS)
def test_on_a_given_database(name, bikesched_dsn):
    assert PRINTS[name] in run(name, BIKESCHED_DSN=bikesched_dsn)


def test_with_no_database_at_hand(tmp_path):
    assert PRINTS["approval"] in run("approval", BIKESCHED_DSN="", TMPDIR=str(tmp_path))
