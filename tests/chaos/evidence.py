"""What is known after a run, from the ledger and the application's own tables."""

from collections import defaultdict, namedtuple

from tests.chaos import workload

Effect = namedtuple("Effect", "kind number started written writer key seen")


class Evidence:
    def __init__(self, ledger, query):
        self.faults_over_at = ledger.entries("faults over")[0]["at"]
        self.burst = ledger.entries("burst")
        """When the last, rate-limited jobs were sent, and then each of their starts."""
        self.events = defaultdict(dict)
        """For each event in a producer's transaction, its entry by transaction."""
        for index in range(workload.PRODUCERS):
            for entry in ledger.entries(f"producer {index}"):
                self.events[entry["event"]][entry["transaction"]] = entry

        self.receipts = {row[0] for row in query("SELECT transaction FROM receipts")}
        # One that was acknowledged is owed, even if the server has since forgotten it.
        self.committed = sorted(self.receipts | self.events["committed"].keys())
        self.owed = defaultdict(list)
        """The numbers of the committed jobs, by kind."""
        for transaction in self.committed:
            for kind, numbers in workload.contents(transaction).items():
                self.owed[kind] += numbers

        self.starts = defaultdict(list)
        for number, at in ledger.starts():
            self.starts[number].append(at)

        self.effects = defaultdict(list)
        """The accepted runs, by kind and in order of their start."""
        for row in query(f"SELECT {', '.join(Effect._fields)} FROM effects ORDER BY started"):
            self.effects[row[0]].append(Effect(*row))

        self.tallies = dict(map(tuple, query("SELECT id, total FROM tallies")))
        self.checkpoints = {(e["number"], e["started"]) for e in ledger.entries("checkpoints")}
        """The runs in which a handler's own `commit()` returned."""

    def when(self, event, transaction):
        entry = self.events[event].get(transaction)
        return entry and entry["at"]
