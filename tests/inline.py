"""A host whose workers live in the test's own process. Every message is still pickled, as for a pipe."""

import pickle

from parl_agents.workers.links import Host, Link, Placed, Server, dumps


def copied(message):
    return pickle.loads(dumps(message))


class InlineLink(Link):
    def __init__(self, pickled_spec, deliver):
        self.server, self.deliver = Server(), deliver
        deliver(self, Placed())
        deliver(self, self.server.start(pickled_spec))

    def request(self, request):
        self.deliver(self, copied(self.server.answer(copied(request))))

    def stop(self):
        self.server.close()

    def join(self, deadline):
        pass


class InlineHost(Host):
    def start(self, pickled_spec, deliver):
        return InlineLink(pickled_spec, deliver)
