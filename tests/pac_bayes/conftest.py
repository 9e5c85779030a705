import pytest

from uc_jax import pac_bayes
from uc_jax.pac_bayes import certification


@pytest.fixture
def problem_of(monkeypatch):
    """Gives the problem that `certify` builds from these arguments, and trains nothing."""

    class BuiltError(Exception):
        pass

    def stop(problem, *_):
        raise BuiltError(problem)

    def built(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(certification, "train_the_best", stop)
            with pytest.raises(BuiltError) as raised:
                pac_bayes.certify(*arguments, **options)
        return raised.value.args[0][0].rotated()

    return built
