"""A scheduler that keeps tokens flowing: the more requests decode, the less a step prefills.

maiaray serve llama-3.1-8b --count 500 --input-tokens 4000 --output-tokens 200 --rate 6 \
    --scheduler workloads/policies/decodes_first.py
"""

import maiaray


class DecodesFirst(maiaray.Scheduler):
    def prefill_tokens(self, replica, room):
        return max(room // replica.running, 256)

    def victim(self, running):
        """The one that has the least to prefill again."""
        return min(running, key=lambda request: request.input_tokens + request.made_tokens)
