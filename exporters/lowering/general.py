"""The general rule for each operation of `ir.spatial`, which a back end uses unless it has a better one."""

from exporters.ir.graph import Rule
from exporters.lowering import convolution, pooling

RULES: dict[str, Rule] = {
    "conv": convolution.conv,
    "conv_input_grad": convolution.conv_input_grad,
    "conv_weight_grad": convolution.conv_weight_grad,
    "max_pool": pooling.max_pool,
    "max_pool_grad": pooling.max_pool_grad,
    "sum_pool": pooling.sum_pool,
    "sum_pool_grad": pooling.sum_pool_grad,
    "relu_grad": pooling.relu_grad,
}
