"""SimpleCIL with a vote among its training features in place of the class means, as in the paper's code."""

from hcsoinn.models.recipes import simplecil


class Settings(simplecil.Settings):
    eval_fc: bool = False
    use_ncm: bool = False
    use_knn: bool = True
