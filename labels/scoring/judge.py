"""Each row's probable true class, and how far the trusted rows bear it out."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bisweep.labels.encoding.dataset import Dataset
from bisweep.labels.scoring.challenge import challenge, error_rate
from bisweep.labels.scoring.copies import originals
from bisweep.labels.scoring.models import Forest, Ridge, compress, kernel_features
from bisweep.labels.scoring.noise import NoiseModel

#: Trees earn their time on ordinary columns, not on pixels, embeddings or text.
FOREST_FEATURES = 200
#: Evidence in nats. Chance gives about 5% of tables a hint, and 1% a proof.
HINT, PROOF = 1.4, 2.7
#: Many trusted rows prove even a trifle, so there is a least evidence for each, and a least missed share.
LEAST_HINT_PER_ROW, LEAST_PER_ROW, LEAST_SHARE = 0.005, 0.015, 0.05
#: Where mistakes are systematic, the weight of the account in which they are still slips.
CAUTION = 0.25


class Diagnosis(NamedTuple):
    #: `[n, classes]`, for the doubtful table: P(true class | features, given label).
    posterior: Tensor
    interval: tuple[float, float]
    systematic: bool
    #: The share of trusted rows, or of doubtful ones if there are none, whose label the models predict.
    accuracy: float


def judge(data: Dataset, seed: int) -> Diagnosis:
    """A row with no label gets a posterior from its features alone."""
    features, classes = torch.from_numpy(data.features), len(data.classes.names)
    given, truth, twins = map(torch.tensor, (data.classes.given, data.classes.trusted, data.twins))
    compact, count, paired = compress(features, seed), len(given), twins >= 0

    # The models see a row once, however often it stands. One that is in both tables counts as trusted.
    of_trusted = originals(compact[count:], truth, seed) + count
    of_doubtful = originals(compact[:count], given, seed).index_put_((paired,), of_trusted[twins[paired]])
    seen, place = torch.cat([of_doubtful, of_trusted]).unique(return_inverse=True)
    compact, labels = compact[seen], torch.cat([given, truth])[seen]
    trusted, place = seen >= count, place[:count]
    models: list[Ridge | Forest] = [Ridge(kernel_features(compact, seed)), Ridge(compact)]
    if 0 < data.plain_features <= FOREST_FEATURES:
        models.append(Forest(features[seen, : data.plain_features], seed))
    targets = one_hot(labels.clamp(min=0), classes).float()
    targets[labels < 0] = targets[labels >= 0].mean(dim=0)

    def fit(scores: list[Tensor]) -> NoiseModel:
        return NoiseModel(torch.stack(scores, dim=2), labels, trusted, seed)

    def of_table(posterior: Tensor) -> Tensor:
        return torch.where(trusted[:, None], targets, posterior)[place]

    def share(posterior: Tensor) -> float:
        return 1 - float(of_table(posterior)[given >= 0, given[given >= 0]].mean())

    own = [model.taught_by(trusted, targets[trusted]) for model in models if data.classes.all_trusted]
    noise = fit([model.held_out(targets) for model in models] + own)
    targets[~trusted] = noise.posterior(labels)[~trusted].float()
    noise = fit([model.held_out(targets) for model in models])
    prior, posterior = noise.prior(as_trusted=True), noise.posterior(labels)
    shares, systematic = [share(posterior)], False
    if own:
        test = challenge(prior, torch.stack(own, dim=2), trusted, labels[trusted])
        if test.surer > max(HINT, LEAST_HINT_PER_ROW * int(trusted.sum())):
            noise.sharpen(test.power)
            posterior = noise.posterior(labels)
        # Where a row has both labels, see whether the given one tells as much as the model holds.
        rows = place[paired]
        told = noise.posterior(torch.full_like(labels, -1).index_put_((rows,), given[paired]))
        evidence = test.different + float((noise.prior() / (told + 1e-3))[rows, labels[rows]].log().sum())
        evidence /= max(LEAST_PER_ROW * int(trusted.sum()) / PROOF, 1)
        # A model that misses few trusted rows, yet disputes many labels, shows that many are wrong.
        guesses = test.corrected.argmax(dim=1)
        error, deviation = error_rate(guesses[trusted], labels[trusted], posterior.mean(dim=0))
        disputed = float((guesses[place] != given)[given >= 0].float().mean())
        least, most = (disputed - error) / (1 - error), share(test.corrected)
        if (missed := (least - share(posterior)) * (1 - error)) > LEAST_SHARE:
            evidence = max(evidence, missed**2 / (deviation**2 + disputed * (1 - disputed) / count) / 2)
        # Mistakes can hide among the models' own errors, unless rows with both labels speak against that.
        shares += [most] * (evidence > -HINT)
        if systematic := evidence > PROOF:
            # No row shows how much the labels still know: as much as if slips were random, or nothing.
            cautious, prior = fit(own).posterior(labels), test.corrected
            shares[0] = max(share(cautious), min(least, most))
            posterior = prior.lerp(cautious, CAUTION * (most - shares[0]) / (most - share(cautious) or 1))

    checked = trusted if trusted.any() else labels >= 0
    guesses, shares = prior[checked].argmax(dim=1), [*shares, share(posterior)]
    margin = 1.96 * error_rate(guesses, labels[checked], posterior.mean(dim=0))[1]
    interval = max(min(shares) - margin, 0.0), min(max(shares) + margin, 1.0)
    accuracy = float((guesses == labels[checked]).float().mean())
    return Diagnosis(of_table(posterior), interval, systematic, accuracy)
