"""GPyTorch's exact Gaussian process on 16,000 points, with a Matérn kernel: likelihood and gradient."""

import gpytorch
import torch
from workload import Array, Workload, relative_error

POINTS, DIFFERENCE_STEP = 16000, 1e-4


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: Array, y: Array) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.covariance = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu=2.5))

    def forward(self, x: Array) -> Array:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.covariance(x))


def build(shrink: int) -> Workload:
    x = torch.rand(max(4, POINTS // shrink), 3)
    y = torch.sin(6 * x).sum(1) + 0.1 * torch.randn(len(x))
    model = Model(x, y).train()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    parameters = list(model.parameters())

    def loss() -> Array:
        with gpytorch.settings.fast_computations(False, False, False):  # This asks for Cholesky.
            return -likelihood(model(x), y)

    def step() -> Array:
        value = loss()
        gradient = torch.autograd.grad(value, parameters)
        return torch.cat([part.detach().reshape(-1) for part in (value, *gradient)])

    @torch.no_grad()
    def loss_after(shift: float) -> Array:
        for parameter in parameters:
            parameter += shift
        value = loss()
        for parameter in parameters:
            parameter -= shift
        return value

    def residual(result: Array) -> float:
        """Compares the gradient with a central difference."""
        slope = (loss_after(DIFFERENCE_STEP) - loss_after(-DIFFERENCE_STEP)) / (2 * DIFFERENCE_STEP)
        return relative_error(result[1:].sum(), slope)

    return Workload(step, residual, lambda result: result, tolerance=1e-6)
