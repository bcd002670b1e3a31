"""What is measured of a workload before its cells run. The catalogue predicts those from it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """What a workload does on one device, as far as DDP cares. Measured, so a user's own model has them too."""

    backwards: int = 1  # for each micro-batch
    optimizers: int = 1
    leaves_parameters_unused: bool = False
    graph_changes: bool = False  # on one rank, from one backward to another
    differs_by_rank: bool = False
    unfreezes_parameters: bool = False  # that were frozen in the first forward
    runs_every_layer: bool = False  # in each forward, whatever its backward reaches
    runs_a_layer_in_vain: bool = False  # it trains, and its output leads to no loss
    sparse: bool = False
    # Its memory, with a gradient that is still to be used. A cast between the two makes a copy.
    shares_a_sparse_gradient: bool = False
    shares_a_sparse_gradient_under_autocast: bool = False
    sparse_layer_gets_dense_gradient: bool = False
    sparse_layer_gets_no_gradient: bool = False
    returns_an_unused_output: bool = False  # to which some parameter leads that no loss reaches
    gradients_come_in_order: bool = False  # that of the parameters, so that DDP's first buckets stay as they are
    uses_a_parameter_twice: bool = False
    ties_weights: bool = False
    optimizer_state_is_partial: bool = False  # it has some, but none for a parameter that it should train
    can_checkpoint: bool = True
    checkpoints_a_parameter_twice: bool = False
    takes_loss_kwargs: bool = False  # so that the HF Trainer expects a loss that is divided by its count
    # These two are measured only in a block of a pipeline.
    checkpoints_the_way_to_its_input: bool = False
    calls_a_layer_around_another: bool = False
