"""A character-level language model made of the same layers, attending only backwards."""

import torch
from timm.models import checkpoint
from torch import Tensor, nn

from uvit.system.errors import require


class LanguageModel(nn.Module):
    """Maps (B, T) characters to (B, T, characters) logits. As in GPT-2, the head shares the embedding's weights."""

    def __init__(self, blocks: nn.Module, embed_dim: int, context: int, num_classes: int, dropout: float) -> None:
        super().__init__()
        self.embed_dim = embed_dim
        self.context = context
        self.grad_checkpointing = False
        self.embedding = nn.Parameter(0.02 * torch.randn(num_classes, embed_dim))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, context, embed_dim))
        self.pos_drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(blocks.children())
        self.norm = nn.LayerNorm(embed_dim, eps=1e-6)

    def forward(self, characters: Tensor) -> Tensor:
        x = nn.functional.embedding(characters, self.embedding) + self.pos_embed[:, : characters.shape[1]]
        x = self.pos_drop(x)
        for block in self.blocks:
            x = checkpoint(block, x, is_causal=True) if self.grad_checkpointing else block(x, is_causal=True)
        return self.norm(x) @ self.embedding.T

    @torch.no_grad()
    def require_causal(self) -> None:
        """A block that ignored `is_causal` would read the answer, and win."""
        generator = torch.Generator().manual_seed(0)
        characters = len(self.embedding)
        text = torch.randint(characters, (self.context,), generator=generator)
        other = (text + torch.randint(1, max(2, characters), text.shape, generator=generator)) % characters
        # Row t is the text up to position t, and differs from it everywhere after.
        is_kept = torch.ones(self.context, self.context, dtype=torch.bool).tril()
        logits = self.eval()(torch.where(is_kept, text, other).to(self.embedding.device)).cpu()
        change = (logits - logits[-1]).abs().amax(-1)[is_kept].max()
        require(change < 1e-4, "This block lets a position see later ones despite is_causal, so it has no score")

    @torch.no_grad()
    def sample(self, start: list[int], length: int, temperature: float = 0.8) -> list[int]:
        text = list(start)
        generator = torch.Generator().manual_seed(0)
        for _ in range(length):
            logits = self.eval()(torch.tensor([text[-self.context :]], device=self.embedding.device))[0, -1].cpu()
            text.append(int(torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)))
        return text
