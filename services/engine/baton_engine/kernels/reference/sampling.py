"""Sampling and log-probabilities in plain torch. This defines the noise that every back end must draw."""

import torch
from torch import Tensor

from baton_engine.kernels.interface import LogprobsTensors, SamplingMetadata

WORD = 0xFFFFFFFF
DROPPED_LOGIT = -10_000.0  # Its probability is 0 in float32, and the API shows it as it does minus infinity.


def _mix(x: Tensor) -> Tensor:
    """Chris Wellons' two-round 32-bit integer hash, on int64 because torch has no unsigned arithmetic."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & WORD
    return x ^ (x >> 15)


def gumbel_noise(noise_keys: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocabulary] of noise, each a function of its row's key and its token alone."""
    first, second = (noise_keys.long() & WORD).split(1, dim=1)
    bits = _mix((_mix(torch.arange(vocab_size, device=noise_keys.device) ^ first) + second) & WORD)
    uniform = ((bits >> 9).float() + 0.5) / (1 << 23)
    return -torch.log(-torch.log(uniform))


def sample(logits: Tensor, rows: SamplingMetadata) -> Tensor:
    edited = _apply_edits_and_mask(logits, rows)
    best = edited.max(1, keepdim=True).values
    ids = edited.argmax(1)
    greedy = rows.temperature == 0
    if not greedy.all():
        scaled = _filter((edited - best) / rows.temperature.masked_fill(greedy, 1)[:, None], rows)
        ids = torch.where(greedy, ids, (scaled + gumbel_noise(rows.noise_keys, logits.shape[1])).argmax(1))
    return torch.where((logits < torch.inf).all(1) & best[:, 0].isfinite(), ids, -1)


def processed_logits(logits: Tensor, rows: SamplingMetadata, drawn: Tensor) -> Tensor:
    """The logits that `drawn` was drawn from. As in vLLM, a greedy row gets only its edits and its mask."""
    edited = _apply_edits_and_mask(logits, rows)
    greedy = (rows.temperature == 0)[:, None]
    scaled = (edited - edited.max(1, keepdim=True).values) / rows.temperature[:, None].masked_fill(greedy, 1)
    kept, drawn = torch.where(greedy, scaled, _filter(scaled, rows)), drawn.clamp(min=0).long()[:, None]
    # Another back end may round a filter's threshold so that it keeps one more token.
    return kept.scatter(1, drawn, scaled.gather(1, drawn)).nan_to_num(DROPPED_LOGIT).clamp(min=DROPPED_LOGIT)


def _apply_edits_and_mask(logits: Tensor, rows: SamplingMetadata) -> Tensor:
    edited = logits.clone()
    edit_rows = torch.repeat_interleave(rows.edit_starts.diff().long())
    edits = slice(int(rows.edit_starts[0]), int(rows.edit_starts[-1]))
    ids, penalties = rows.edit_ids[edits].long(), rows.edit_penalties[edits]
    old = edited[edit_rows, ids]
    edited[edit_rows, ids] = torch.where(old > 0, old / penalties, old * penalties) + rows.edit_offsets[edits]
    masked = rows.mask_rows >= 0
    if masked.any():
        tokens = torch.arange(logits.shape[1], device=logits.device)
        allowed = (rows.masks[rows.mask_rows[masked].long()][:, tokens // 32] >> (tokens % 32)) & 1
        edited[masked] = edited[masked].masked_fill(allowed == 0, -torch.inf)
    return edited


def _filter(scaled: Tensor, rows: SamplingMetadata) -> Tensor:
    """Set what the filters drop to -inf. The best of each row is 0."""
    if (rows.top_k > 0).any():
        top_k = torch.where(rows.top_k > 0, rows.top_k, scaled.shape[1]).clamp(max=scaled.shape[1]).long()
        threshold = scaled.topk(int(top_k.max()), dim=1).values.gather(1, top_k[:, None] - 1)
        scaled = scaled.masked_fill(scaled < threshold, -torch.inf)
    scaled = _keep_mass(scaled, -scaled, rows.top_p)
    scaled = scaled.masked_fill(scaled < rows.min_p.log()[:, None], -torch.inf)
    if (rows.typical_p < 1).any():
        logprobs = scaled.log_softmax(1)
        entropy = torch.special.entr(logprobs.exp()).sum(1, keepdim=True)
        scaled = _keep_mass(scaled, (logprobs + entropy).abs(), rows.typical_p)
    return scaled


def _keep_mass(scaled: Tensor, cost: Tensor, mass: Tensor) -> Tensor:
    """Keep the tokens of lowest cost until they hold `mass`."""
    if (mass >= 1).all():
        return scaled
    costs, order = cost.sort(1)
    cumulative = scaled.softmax(1).gather(1, order).cumsum(1)
    last = (cumulative < mass[:, None]).sum(1, keepdim=True).clamp(max=scaled.shape[1] - 1)
    return scaled.masked_fill((cost > costs.gather(1, last)) & (mass < 1)[:, None], -torch.inf)


def gather_logprobs(out: LogprobsTensors, logits: Tensor, ids: Tensor) -> None:
    total = logits.logsumexp(1, keepdim=True)
    chosen = logits.gather(1, ids.clamp(min=0).long()[:, None])
    out.logprobs.copy_((chosen - total)[:, 0])
    out.ranks.copy_((logits > chosen).sum(1) + 1)
    if k := out.top_ids.shape[1]:
        best, best_ids = logits.sort(dim=1, descending=True, stable=True)
        out.top_ids.copy_(best_ids[:, :k])
        out.top_logprobs.copy_(best[:, :k] - total)
