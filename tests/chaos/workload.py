"""Which jobs each producer transaction holds. Producers and the audit both go by this."""

from itertools import count

PRODUCERS = 2
LEASE = 2.0
CONCURRENCY = 32

RUNNING_LIMIT = 2
RATE, RATE_PER = 3, 0.1
BURST = 90
BATCH_SIZE = 5
UNIQUE_DELAY = 0.5

JOBS_PER_TRANSACTION = 200
WITHOUT_SESSION = {"plain": 87, "plain_async": 85, "flaky": 1, "small_tenant": 1}
INCREMENTS = {"increment": 2, "increment_async": 1, "increment_locked": 1}
_WITH_SESSION = {"write": 8, "write_async": 2, "row": 2, "staged": 2, **INCREMENTS}
_FLOWS = [
    *[{"serial": 8}, {"capped": 8}, {"parent": 6, "join": 1, "tail": 1}, {"item": 8}] * 2,
    {"item": 8, "bad_item": 1},
    {"paced": 8},
]
_NUMBERS_PER_TRANSACTION = 1000
_HOT_ROWS, _TRANSACTIONS_PER_ROW = 3, 10


def contents(transaction):
    """The numbers of its jobs, by kind. No number is used twice, even after a rollback."""
    flow = _FLOWS[transaction // PRODUCERS % len(_FLOWS)]
    numbers = count(transaction * _NUMBERS_PER_TRANSACTION)
    kinds = WITHOUT_SESSION | _WITH_SESSION | flow
    return {kind: [next(numbers) for _ in range(jobs)] for kind, jobs in kinds.items()}


def undone_number(transaction):
    """The job that it enqueues inside a savepoint, which it rolls back."""
    return (transaction + 1) * _NUMBERS_PER_TRANSACTION - 1


def transaction_of(number):
    return number // _NUMBERS_PER_TRANSACTION


def serial_key(number):
    """Each key has one producer, so the order of its numbers is the order of their commits."""
    return transaction_of(number) % PRODUCERS, number % 4


def unique_key(transaction):
    """Shared by neighbouring transactions of all producers."""
    return transaction // (3 * PRODUCERS)


def tally_of(transaction):
    """The row that it increments, as its jobs do too.

    New rows keep taking over, since workers lock a row they have met on and no longer check it.
    """
    generation = transaction // (_HOT_ROWS * _TRANSACTIONS_PER_ROW)
    return generation * _HOT_ROWS + transaction % _HOT_ROWS
