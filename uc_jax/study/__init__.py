"""Scores that say how well each measure in a table of networks predicts the generalization gap."""

from uc_jax.study.scoring import Scores, evaluate, score, to_latex

__all__ = ["Scores", "evaluate", "score", "to_latex"]
