"""A router that keeps each session on one replica, whatever the load.

maiaray serve llama-3.1-8b --replicas 4 --count 200 --input-tokens 4000 --output-tokens 200 \
    --turns 8 --turn-tokens 500 --pause 2s --rate 4 --router workloads/policies/by_session.py
"""

import maiaray


class BySession(maiaray.Router):
    def choose(self, request, replicas):
        if request.session < 0:
            return super().choose(request, replicas)
        return replicas[request.session % len(replicas)]
