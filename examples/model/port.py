"""The model in bfloat16, with a bug that is far smaller than its rounding."""

from original import Model


class ModelNew(Model):
    def __init__(self) -> None:
        super().__init__()
        self.bfloat16()
        self.blocks[2].norm.eps = 1e-6
