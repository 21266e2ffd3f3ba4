"""Random branches that really run on several dicts, and write what depends on their reads."""

import random
from dataclasses import dataclass, field
from hashlib import blake2b

from monitor.model.event import Event

NAMESPACES = ["prices", "quotes", "invoices"]
KEYS = ["a/1", "a/2", "a/3", "b/1", "b/2"]


def mixed(*parts):
    return blake2b(repr(parts).encode(), digest_size=6).hexdigest()


@dataclass(eq=False)
class Actor:
    run: str
    name: str
    parent: "Actor | None"
    checkpoint: dict
    outcome: str | None = None
    touched: dict = field(default_factory=dict)
    before_images: list = field(default_factory=list)

    def line(self):
        return [self, *(self.parent.line() if self.parent else [])]

    def survived(self):
        return all(each.outcome == "commit" for each in self.line())


class Fleet:
    """The store maps a namespace and key to the number of the step that wrote it."""

    def __init__(self, seed, clocks):
        self.random, self.clocks = random.Random(seed), clocks
        self.tells_digests = self.random.random() < 0.7
        self.store, self.values, self.minds = {}, {None: ""}, {}
        self.steps, self.events, self.actors = [], [], []
        self.seqs = {name: self.random.randrange(1000) for name in NAMESPACES}
        for _ in range(self.random.randint(20, 120)):
            self.step()
        for actor in reversed(self.open()):
            self.end(actor)

    def open(self):
        return [actor for actor in self.actors if actor.outcome is None]

    def emit(self, actor, namespace, op, **fields):
        self.seqs[namespace] += 1
        stamps = {
            "source": {"seq": len(self.events) * 10**6, "source": "one process"},
            "ts": {"seq": self.seqs[namespace], "ts": float(len(self.events))},
            None: {"seq": self.seqs[namespace]},
        }[self.clocks]
        self.events.append(Event(namespace, op, actor.run, actor.name, **stamps, **fields))

    def step(self):
        roll, opened = self.random.random(), self.open()
        if not opened or (roll < 0.25 and len(opened) < 4):
            return self.fork(self.random.choice([None, None, None, *opened[:1]]))
        # A parent waits for its children.
        actor = self.random.choice([a for a in opened if all(b.parent is not a for b in opened)])
        namespace = self.random.choice(list(actor.touched))
        if roll < 0.5:
            return self.read(actor, namespace)
        if roll < 0.8:
            return self.write(actor, namespace)
        return self.end(actor)

    def fork(self, parent):
        run = parent.run if parent else f"run{self.random.randrange(4)}"
        actor = Actor(run, f"B{len(self.actors)}", parent, dict(self.store))
        choices = list(parent.touched) if parent else NAMESPACES
        actor.touched = dict.fromkeys(self.random.sample(choices, min(2, len(choices))))
        self.actors.append(actor)
        self.minds[actor] = self.minds.get(parent, "")
        self.steps.append((actor, "fork", None, None))
        for namespace in actor.touched:
            self.emit(actor, namespace, "fork", parent=parent and parent.name)

    def read(self, actor, namespace):
        scan = self.random.random() < 0.15
        for key in KEYS[:3] if scan else [self.random.choice(KEYS)]:
            writer = self.store.get((namespace, key))
            self.minds[actor] = mixed(self.minds[actor], value := self.values[writer])
            self.steps.append((actor, "read", (namespace, key), writer))
        if scan:
            self.emit(actor, namespace, "read", prefix="a/")
        else:
            self.emit(
                actor, namespace, "read", key=key, digest=value if self.tells_digests else None
            )

    def write(self, actor, namespace):
        place, number = (namespace, self.random.choice(KEYS)), len(self.steps)
        before = self.store.get(place)
        for each in actor.line():
            each.before_images.append((place, before))
        self.store[place], self.values[number] = number, mixed(number, self.minds[actor])
        self.steps.append((actor, "write", place, number))
        digests = {"digest": self.values[number], "before": self.values[before]}
        self.emit(actor, namespace, "write", key=place[1], **digests)

    def end(self, actor):
        actor.outcome = "abort" if self.random.random() < 0.3 else "commit"
        strategy = self.random.choice(["undo", "undo", "skip", "restore"])
        if actor.outcome == "abort" and strategy == "undo":
            for place, before in reversed(actor.before_images):
                self.store[place] = before
                self.emit(actor, place[0], "undo", key=place[1], digest=self.values[before])
        for namespace in actor.touched:
            if actor.outcome == "abort" and strategy == "restore":
                for key in KEYS:
                    self.store[namespace, key] = actor.checkpoint.get((namespace, key))
                self.emit(actor, namespace, "restore")
            self.emit(actor, namespace, actor.outcome)
        if actor.outcome == "commit" and actor.parent:
            self.minds[actor.parent] = mixed(self.minds[actor.parent], self.minds[actor])
            self.steps.append((actor, "return", None, None))

    def survivors_steps(self):
        return (step for step in self.steps if step[0].survived())

    def what_differs(self):
        """Run the survivors alone: whose reads, and which keys, come out differently?"""
        store, minds, branches = {}, {}, set()
        for actor, op, place, number in self.survivors_steps():
            if op == "fork":
                minds[actor] = minds.get(actor.parent, "")
            elif op == "return":
                minds[actor.parent] = mixed(minds[actor.parent], minds[actor])
            elif op == "write":
                store[place] = mixed(number, minds[actor])
            else:
                minds[actor] = mixed(minds[actor], value := store.get(place, ""))
                if value != self.values[number]:
                    branches.add((actor.run, actor.name))
        places = store.keys() | self.store.keys()
        keys = {p for p in places if store.get(p, "") != self.values[self.store.get(p)]}
        return branches, keys

    def what_was_reached(self):
        """By provenance. With no clocks, what a branch did in another namespace has no order."""
        reached, anywhere = {}, {}
        while True:
            reached, owed, bad = {}, {}, set()
            for actor, op, place, number in self.survivors_steps():
                if op == "fork" and (actor.parent in reached or anywhere.get(actor.parent)):
                    reached[actor] = set(NAMESPACES)
                elif op == "return" and actor in reached:
                    reached.setdefault(actor.parent, set()).update(reached[actor])
                elif op == "write":
                    owed[place] = number
                    if actor in reached or anywhere.get(actor, set()) - {place[0]}:
                        bad.add(number)
                elif op == "read" and (number in bad or number != owed.get(place)):
                    reached.setdefault(actor, set()).add(place[0])
            if self.clocks or reached == anywhere:
                break
            anywhere = reached
        places = owed.keys() | self.store.keys()
        keys = {p for p in places if self.store.get(p) != owed.get(p) or owed.get(p) in bad}
        return {(actor.run, actor.name) for actor in reached}, keys
