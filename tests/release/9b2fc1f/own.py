import flax.linen as nn


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x - self.param("mean", nn.initializers.zeros, (1, 3), "float32")
        return nn.Dense(2)(nn.BatchNorm(use_running_average=True)(x))


model = Model()
