"""An actor whose module is quick to import."""

from monarch.actor import Actor, endpoint


class Helper(Actor):
    def __init__(self):
        self.heard = []

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def hear(self, item):
        self.heard.append(item)

    @endpoint
    def recall(self):
        return self.heard


def helpers_on(hosts, count=2):
    """With a bootstrap, so that each attachment does not load torch only because the tests have."""
    return hosts.spawn_procs({"gpus": count}, bootstrap=lambda: None).spawn("helper", Helper)
