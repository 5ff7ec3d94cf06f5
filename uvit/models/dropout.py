"""Where a recipe's dropout falls: on the embedded tokens, and on what each branch adds to the residual stream."""

from timm.layers import GatedMlp, GluMlp, Mlp, SwiGLU
from torch import nn

DROPOUT_PLACES = ("pos_drop", "proj_drop", "drop2")  # timm's names for them


def set_dropout(model: nn.Module, rate: float) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and name.endswith(DROPOUT_PLACES) and not name.startswith("head"):
            module.p = rate
        # timm's rate also falls on an FFN's hidden units, which would regularise only the models that have one.
        if isinstance(module, Mlp | GluMlp | SwiGLU | GatedMlp):
            module.drop1.p = 0.0
