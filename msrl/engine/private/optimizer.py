"""Runs MindSpore's graph optimiser without its pass `auto_monad_eliminator`.

That pass lets one read of a Parameter stand for a later one, and overlooks a write between them that lies in
a branch or goes to a Parameter that a branch chose. No option turns a pass off. There is only a list of the
passes that may run, by optimiser and round, so this module lists all the others.
"""

import contextlib
import functools
from collections.abc import Iterator

from mindspore._c_expression import GraphExecutor_

# For each optimiser: its most rounds, its passes that are lists of rewrite rules, and its other passes.
_STATE = "updatestate_depend_eliminate updatestate_assign_eliminate updatestate_loads_eliminate"
_SHARED_RULES = (
    "switch_simplify loop_unroll a_1 recompute_prepare accelerated_algorithm get_grad_eliminate_ "
    "cell_reuse_handle_not_recompute_node_pass meta_morphosis"
)
_SHARED_PASSES = (
    f"{_STATE} with_stream_mark parameter_eliminate meta_shard_fg_expand merge_forward "
    "cell_reuse_recompute_pass meta_fg_expand renormalize add_forward_monad_depend auto_monad_grad cse "
    "meta_morphosis_renormalize meta_morphosis_event_method meta_morphosis_auto_monad_grad"
)
_OPTIMIZERS = {
    "opt_a": (
        16,
        f"{_SHARED_RULES} a_2 a_3 shard_inline virtual_shard_identity virtual_dataset virtual_output "
        "before_grad after_resolve a_after_grad",
        f"{_SHARED_PASSES} expand_dump_flag shard merge_send_recv auto_parallel parallel flash_sp merge_comm "
        "allreduce_fusion matmul_add_comm_reduction allreduce_slice_to_reducescatter offload_activation "
        "merge_recompute_call_nodes set_forward_comm_id_for_comm_node_pass flash_sp_send_recv_attached "
        "receive_attached",
    ),
    "jit_opt_a": (
        16,
        f"{_SHARED_RULES} specialize_transform updatestate_useless_node_eliminater j_node_and_user_rematch "
        "replace_old_param inline_without_move replace_applicator",
        _SHARED_PASSES,
    ),
    "opt_b": (8, "b_1 b_2", f"{_STATE} renormalize cse"),
    "jit_opt_b": (8, "frontend_op_eliminate inline_after_opt_a", ""),
    "opt_after_cconv": (8, "c_1", f"{_STATE} parameter_eliminate cse renormalize"),
    "jit_opt_after_cconv": (
        8,
        "c_1 call_graph_tuple_transform tuple_list_get_item_eliminator switch_simplify",
        f"{_STATE} parameter_eliminate cse none_parameter_eliminate renormalize",
    ),
    "opt_trans_graph": (1, "d_1 switch_simplify", "none_parameter_eliminate renormalize"),
    "opt_resolve": (4, "resolve", ""),
    "loop_unroll_optimizer": (4, "loop_unroll", ""),
    "mutable_eliminate": (2, "mutable_op_eliminate", ""),
    "partial_eliminate": (2, "partial_eliminate_", ""),
    "grad_partial_transform": (2, "grad_partial_transform", ""),
    "add_attr": (2, "", "tag_attr meta_addattr_fg_expand"),
    "opt_after_recompute": (2, "", "cse"),
    "opt_after_jit_grad": (4, "ad_related_special_op_eliminate inline_after_jit_grad", _STATE),
    "symbol_engine_opt": (
        1,
        "elim_shapecalc elim_not_effective opt_reshape fold_const_symbol",
        "build renormalize",
    ),
    "view_inplace": (
        4,
        "inline eliminate_virtual_view",
        "virtual_view_grad_insert virtual_view_insert do_inplace_input_replace isolate_inplace_func_replace "
        "remove_redundant_virtual_ops updatestate_depend_eliminate",
    ),
}


@functools.cache
def allowed_passes() -> list[str]:
    executor = GraphExecutor_.get_instance()
    executor.set_optimize_config([])  # changes nothing, but makes MindSpore register its rules
    rules = executor.get_optimize_config().split("Opt substitutions:")[1].split("Opt PassItems:")[0].split()
    names = []
    for optimizer, (rounds, lists, others) in _OPTIMIZERS.items():
        for prefix in (f"{optimizer}.r{k + 1}" for k in range(rounds)):
            names += [f"{prefix}.j{jump}.{name}" for name in f"{lists} {others}".split() for jump in range(3)]
            names += [f"{prefix}.{name}.{rule}" for name in lists.split() for rule in rules]
    return names


@contextlib.contextmanager
def without_merged_reads() -> Iterator[None]:
    executor = GraphExecutor_.get_instance()
    executor.set_config_passes(allowed_passes())
    try:
        yield
    finally:
        executor.set_config_passes([])
