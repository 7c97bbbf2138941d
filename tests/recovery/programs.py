"""Random handlers as data, and the ways in which a deploy changes one."""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count

WEIGHTS = {
    "charge": 7,  # a payment that can be undone
    "fee": 2,  # one that cannot
    "either": 2,  # a card that is declined or times out is caught, and another one is charged
    "ship": 2,  # uses the latest charge
    "sleep": 3,
    "approval": 1,  # takes an event that was published before the job began
    "bug": 1,
    "catch": 1.5,
    "finally": 1,
    "loop": 1.5,
    "branches": 1.5,
    "call": 2,
    "spawn": 0.7,
    "map": 0.7,
}
PARTS = {"catch": 2, "finally": 2, "loop": 1, "branches": 2, "call": 1, "spawn": 1, "map": 2}

# What happens on each call of a payment. The last entry goes on for ever.
TROUBLES = {
    ("ok",): 14,
    ("slow",): 4,
    ("down", "ok"): 2,
    ("down",): 1,
    ("decline",): 1.5,
    ("hang", "ok"): 1,
    ("hang", "down"): 1.5,
    ("hang", "down", "down", "ok"): 1,
    ("crash", "ok"): 2,
    ("crash", "down"): 1,
    ("crash", "down", "down", "ok"): 1,
    ("reset",): 1,
}


@dataclass
class Instruction:
    kind: str
    item: str  # what it means to the provider. A deploy may change the step's name, and leaves this
    name: str
    troubles: tuple[str, ...] = ("ok",)
    variant: int = 0
    parts: list = field(default_factory=list)


def generate(chance):
    numbers = count()

    def program(depth):
        kinds = [kind for kind in WEIGHTS if depth < 2 or kind not in PARTS]
        length = chance.randint(3, 6) if depth == 0 else chance.randint(1, 3 - depth + 1)
        return [instruction(kind, depth) for kind in chance.choices(kinds, [WEIGHTS[k] for k in kinds], k=length)]

    def instruction(kind, depth):
        name = f"{kind}{next(numbers)}"
        [troubles] = chance.choices(list(TROUBLES), list(TROUBLES.values()))
        parts = [program(depth + 1) for _ in range(PARTS.get(kind, 0))]
        return Instruction(kind, name, name, troubles, chance.randrange(3), parts)

    return program(0)


def deployed(program, chance):
    """The program with a step added, removed or renamed, with or without `patched`. Returns what changed, too."""
    program = deepcopy(program)
    block = chance.choice([program, *(it.parts[0] for it in program if it.kind == "loop")])
    payments = [n for n, it in enumerate(block) if it.kind in ("charge", "fee")]
    change = chance.choice(["add", "remove", "rename"] if payments else ["add"])
    place = chance.randrange(len(block)) if change == "add" else chance.choice(payments)
    old = [] if change == "add" else [block[place]]
    new = {"add": [Instruction("receipt", "receipt", "receipt")], "remove": []}.get(change)
    if new is None:
        new = deepcopy(old)
        new[0].name += "-renamed"
    if patched := chance.random() < 0.5:
        new = [Instruction("patched", "patch", "patch", parts=[new, old])]
    block[place : place + len(old)] = new
    return program, change, patched
