"""What a block keeps of each sequence from step to step."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class CacheSpec:
    """A paged KV cache. Layers with equal ones are a cache group, and share a block table."""

    heads: int
    """Of queries. A chip holds the KV heads that its share of these reads."""
    kv_heads: int
    entry: tuple[int, int]
    """The shape of what it holds for one token of one KV head."""
    window: int = 0
    """How many tokens each one sees, itself included; or 0 for all."""
    expanded_width: int = 0
    """Of a head's key and value together, if the entry is a latent from which those follow."""

    @property
    def storage(self) -> "CacheSpec":
        """Groups for which this is equal share a buffer."""
        return replace(self, window=0)

    def first_needed(self, position: int) -> int:
        """The oldest token that the one at `position` sees."""
        return max(position - self.window + 1, 0) if self.window else 0

    def kept(self, tokens: int) -> int:
        """How many of a prompt's tokens the next one sees."""
        return tokens - self.first_needed(tokens)
