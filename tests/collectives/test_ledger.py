"""Random programs, on a model of the ranks: no alarm while they can finish, and always one when they cannot."""

from hypothesis import given
from hypothesis import strategies as st

from monarch.collectives.ledger import Key, Ledger, Op, find_doomed, is_cycle

RANKS = (0, 1, 2)
GROUPS = [Key("collective", str(index), members) for index, members in enumerate([RANKS, (0, 1), (1, 2)])]
MESSAGES = [Key("send", "0", RANKS, source, target) for source in RANKS for target in RANKS if source != target]


def parts_of(key):
    if key.kind == "collective":
        return dict.fromkeys(key.members, key)
    return {key.source: key, key.destination: key._replace(kind="recv")}


@given(st.lists(st.sampled_from(GROUPS + MESSAGES), max_size=6), st.booleans(), st.randoms(use_true_random=False))
def test_an_alarm_is_raised_exactly_when_the_ranks_cannot_finish(script, is_damaged, random):
    programs = {rank: [parts_of(key)[rank] for key in script if rank in parts_of(key)] for rank in RANKS}
    if is_damaged:
        random.shuffle(programs[0])
        del programs[1][random.randint(0, 6) :]
    counts, waiting = {rank: {} for rank in RANKS}, {}

    def is_matched(op):
        partners = parts_of(op.key._replace(kind="send") if op.key.kind == "recv" else op.key)
        return all(counts[rank].get(key, 0) >= op.number for rank, key in partners.items())

    alarms = []
    while True:
        finished = [rank for rank in RANKS if not programs[rank] and rank not in waiting]
        ledgers = {
            rank: Ledger(dict(counts[rank]), awaited=(waiting[rank],) if rank in waiting else ()) for rank in RANKS
        }
        alarms.append(bool(find_doomed(ledgers, finished, False)) or is_cycle(ledgers, set(RANKS) - set(finished)))
        able = [rank for rank in RANKS if (is_matched(waiting[rank]) if rank in waiting else programs[rank])]
        if not able:
            break
        if (rank := random.choice(able)) in waiting:
            del waiting[rank]
        else:
            key = programs[rank].pop(0)
            counts[rank][key] = counts[rank].get(key, 0) + 1
            waiting[rank] = Op(key, counts[rank][key], key.kind)
    assert alarms[-1] if waiting else not any(alarms)
