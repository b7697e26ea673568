"""This kernel has fq_codel, which the machine's own may lack."""

from tests.engines.test_shaper import (  # noqa: F401
    inside,
    shaper,
    test_the_leaf_queue_is_the_fairest_that_the_kernel_has,
)
