"""The rules of durable steps: each write once, each message once and in order, each child once."""

from collections import Counter, defaultdict

from tests.chaos.workflows import CHILD, END, LAP, MESSAGE, STEP, WRITES, numbers


def findings(evidence):
    workflows = [number for each in evidence.committed for number in numbers(each)]

    def compared(*kinds, place=lambda effect: effect.key):
        """The effects that are missing, and those that are too many."""
        owed = Counter((k, n, at) for k in kinds for n in workflows for at in range(WRITES[k]))
        found = Counter((k, e.number, place(e)) for k in kinds for e in evidence.effects[k])
        return list(owed - found), list(found - owed)

    lost, doubled = compared(STEP, LAP, END)
    unstarted, restarted = compared(CHILD)
    untaken, retaken = compared(MESSAGE, place=lambda effect: effect.seen)
    return {
        "steps: a write was lost": lost,
        "steps: a write was doubled": doubled,
        "steps: a replay gave another result": _wrong_sums(evidence),
        "messages: lost": untaken,
        "messages: taken twice, or never sent": retaken,
        "messages: out of order": _out_of_order(evidence),
        "children: never ran": unstarted,
        "children: started twice": restarted,
    }


def figures(evidence):
    effects = evidence.effects
    return {
        "workflows": len(effects[END]),
        "  writes by steps and checkpoints": sum(len(effects[k]) for k in (STEP, MESSAGE, LAP)),
        "  messages taken": len(effects[MESSAGE]),
        "  children": len(effects[CHILD]),
    }


def _wrong_sums(evidence):
    drawn = Counter()
    for effect in evidence.effects[STEP] + evidence.effects[CHILD]:
        drawn[effect.number] += effect.seen
    return [end.number for end in evidence.effects[END] if end.seen != drawn[end.number]]


def _out_of_order(evidence):
    taken = defaultdict(list)
    for effect in sorted(evidence.effects[MESSAGE], key=lambda effect: effect.key):
        taken[effect.number].append(effect.seen)
    return [number for number, places in taken.items() if places != sorted(places)]
