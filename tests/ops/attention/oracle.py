"""Attention and its gradients in NumPy float64, written from the public arguments alone."""

import ml_dtypes
import numpy as np


def attention(
    query, key, value, d_output=None, d_residual=None, *, rounding=None, reordered=False, **options
):
    """A dict of the output, the residual and, given `d_output`, each gradient.

    With a `rounding` dtype this is the accuracy rule's plain computation: logits, probabilities and their
    cotangents are rounded to it. `reordered` then takes each row's sum of P * dP over the keys first, as dO . O.
    The option `returned` stands for that O.
    The option `modified` maps the capped logits to new ones and their slopes, and `dropout` multiplies the weights.
    """

    def rounded(x):
        if rounding is None:
            return x
        largest = float(ml_dtypes.finfo(rounding).max)  # A finite bias hides nothing.
        return _wide(np.where(np.isinf(x), x, x.clip(-largest, largest)).astype(rounding))

    (B, T, N, H), (_, S, K, _) = query.shape, key.shape
    visible, live_queries, live_keys = _visibility(B, T, S, **options)
    q = np.where(live_queries, _wide(query).swapaxes(1, 2), 0)
    k, v = (np.where(live_keys, _wide(x).swapaxes(1, 2), 0).repeat(N // K, axis=1) for x in (key, value))
    bias, cap, sinks = (options.get(name) for name in ("bias", "logits_soft_cap", "sinks"))
    scale = H**-0.5 if options.get("scale") is None else float(options["scale"])

    products = q @ k.swapaxes(2, 3)
    capped = products * scale if cap is None else cap * np.tanh(products * scale / cap)
    modified, slope = options["modified"](capped) if "modified" in options else (capped, 1)
    logits = np.where(visible, rounded(modified + (0 if bias is None else _wide(bias))), -np.inf)
    sink = np.broadcast_to(-np.inf if sinks is None else _wide(sinks)[:, None, None], (B, N, T, 1))
    logits = np.concatenate([logits, sink], axis=-1)
    top = np.nan_to_num(logits.max(axis=-1, keepdims=True), neginf=0)
    weights = np.exp(logits - top)
    total = weights.sum(axis=-1, keepdims=True)
    all_p = weights / np.where(total == 0, 1, total)
    p = all_p[..., :-1]
    with np.errstate(divide="ignore"):
        residual = (top + np.log(total))[..., 0]
    dropout = options.get("dropout", 1)
    output = rounded(p * dropout) @ v
    results = {"output": output.swapaxes(1, 2), "residual": residual.swapaxes(1, 2)}
    if d_output is None:
        return results

    do = np.where(live_queries, _wide(d_output).swapaxes(1, 2), 0)
    dp = rounded(do @ v.swapaxes(2, 3)) * dropout
    stored = _wide(options["returned"]).swapaxes(1, 2) if "returned" in options else rounded(output)
    shift = (do * stored if reordered else p * dp).sum(axis=-1, keepdims=True)
    if d_residual is not None:
        shift -= _wide(d_residual).swapaxes(1, 2)[..., None]
    d_logits = rounded(p * (dp - shift))
    d_capped = d_logits * np.where(p > 0, slope, 0)
    d_scaled = d_capped if cap is None else d_capped * (1 - (capped / cap) ** 2)

    def per_key_head(x):
        return x.reshape(B, K, N // K, S, -1).sum(axis=2).swapaxes(1, 2)

    results["query"] = (scale * d_scaled @ k).swapaxes(1, 2)
    results["key"] = per_key_head(scale * d_scaled.swapaxes(2, 3) @ q)
    results["value"] = per_key_head(rounded(p * dropout).swapaxes(2, 3) @ do)
    results["scale"] = (d_scaled * products).sum()
    if "modified" in options:
        results["modified"] = capped, d_logits, p > 0
    results["sinks"] = -(all_p[..., -1:] * shift).sum(axis=(0, 2, 3))
    if bias is not None:
        broadcast = tuple(i for i, size in enumerate((1,) * (4 - bias.ndim) + bias.shape) if size == 1)
        results["bias"] = d_logits.sum(axis=broadcast).reshape(bias.shape)
    return results


def exact_and_plain(dtype, returned=None, **arguments):
    """The accuracy rule's references. Where the order of sums matters, `plain` is the worse of two orders.

    See `test_plain_breaks_the_rule_with_its_sums_in_another_order`. With the output that a call `returned`,
    `plain` is also no better than exact arithmetic on that output.
    """
    exact, plain = (attention(**arguments, rounding=r) for r in (None, dtype))
    if arguments.get("d_output") is None:
        return exact, plain
    for how in [{"rounding": dtype}] + [{"returned": returned}] * (returned is not None):
        other = attention(**arguments, **how, reordered=True)
        for name in {"query", "key", "bias", "sinks"} & set(exact):
            is_worse = np.abs(other[name] - exact[name]) > np.abs(plain[name] - exact[name])
            plain[name] = np.where(is_worse, other[name], plain[name])
    return exact, plain


def _wide(x):
    return np.asarray(x).astype(np.float64)


def _visibility(B, T, S, **options):
    def per_example(name, default):
        given = options.get(name)
        return np.broadcast_to(np.asarray(default if given is None else given, np.int64), (B,))[
            :, None, None, None
        ]

    rows, columns = np.arange(T)[:, None], np.arange(S)[None, :]
    live_queries = rows < per_example("query_seq_lengths", T)
    live_keys = columns < per_example("key_value_seq_lengths", S)
    visible = live_queries & live_keys
    position = rows + per_example("query_offset", 0)
    if options.get("is_causal"):
        visible = visible & (columns <= position)
    if (window := options.get("local_window_size")) is not None:
        before, after = map(int, np.broadcast_to(window, (2,)))
        visible = visible & (columns >= position - before) & (columns <= position + after)
    if (ids := options.get("segment_ids")) is not None:
        visible = visible & (ids[:, None, :, None] == options.get("kv_segment_ids", ids)[:, None, None, :])
    if options.get("mask") is not None:
        visible = visible & options["mask"]
    return visible, live_queries, live_keys.swapaxes(2, 3)
