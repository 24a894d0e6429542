"""Each row's probable true class, and how far the evidence bears it out.

What a trusted row shows depends on how it was chosen. A *pair* has both its given and its true label. It
shows P(true class | row, given label), even if it was picked from the top of a ranking. A row with only its
true label is evidence only as part of a random *sample*. A row that is neither just settles its own label.
"""

import torch
from scipy.stats import ks_2samp
from torch import Tensor

from bisweep.labels.encoding.dataset import Dataset
from bisweep.labels.encoding.repeats import originals
from bisweep.labels.scoring.models import Models, compress
from bisweep.labels.scoring.noise import NoiseModel, refit

#: Evidence in nats. Chance gives about 5% of tables a hint, and 1% a proof.
HINT, PROOF = 1.4, 2.7
#: Many trusted rows prove even a trifle, so there is a least evidence for each, and a least missed share.
LEAST_HINT_PER_ROW, LEAST_PER_ROW, LEAST_SHARE = 0.005, 0.015, 0.05
#: Where mistakes are systematic, the weight of the account in which they are still slips.
CAUTION = 0.25
#: People slip towards what a row looks like, which the likelihood puts down to the models. So the odds
#: against a disputed label rise with the share of slips, from a CLEAN table's to a DIRTY one's.
CLEAN, DIRTY, MOST_ODDS, USUAL_ODDS = 0.02, 0.2, 8, 4
#: An estimate is withheld if the interval reaches this far above it, and is three times as high.
WIDE = 0.2


def leads(scores: Tensor, labels: Tensor) -> Tensor:
    """How far each row's label is ahead of the best other class in `scores`. Below 0, it is disputed."""
    labels = labels.clamp(min=0)[:, None]
    return scores.gather(1, labels)[:, 0] - scores.scatter(1, labels, -torch.inf).amax(dim=1)


class Judgement:
    """Weighs a table's labels against the models and the trusted rows. Tensors are over distinct rows."""

    def __init__(self, data: Dataset, seed: int) -> None:
        self.seed, self.systematic = seed, False
        models = self._models_of_distinct_rows(data)
        self.labels = self.truth.where(self.trusted, self.given)
        classes = torch.arange(len(data.classes.names))
        self.targets = targets = (self.labels[:, None] == classes).float()
        targets[self.labels < 0] = targets[self.labels >= 0].mean(dim=0)
        scores = models.scores(targets)
        self._sort_trusted_rows(torch.stack(scores).mean(dim=0))
        self.as_given = (self.given[:, None] == classes).float()
        #: Whether some trusted rows stand for the whole table, so that a rule's mistakes can show.
        self.anchored = data.classes.all_trusted and bool(self.random_pairs or self.sample.any())
        own = models.scores(targets, self.trusted) if self.anchored else []

        noise, slips = self._fit(scores + own), True
        # Unless the rows form clear clusters, many slips fit a clean table too, so they must be proved.
        unclear = not (own or self.pairs.any()) and self.confidence.std() > self.confidence.mean() / 2
        if unclear and self._share(noise.posterior(self.given)) > LEAST_SHARE:
            slips = bool(self._fit(scores, slips=False).misfit - noise.misfit > PROOF)
        # A second fit, to the posterior, would let the pairs' true labels back into their own scores.
        if self.sample.any() or not self.pairs.any():
            targets[~self.trusted] = noise.posterior(self.given)[~self.trusted].float()
            noise = self._fit(models.scores(targets), slips)
        self.prior, self.posterior = noise.prior(bool(self.sample.any())), noise.posterior(self.given)
        #: The shares of wrong labels if mistakes are only slips, and if the labels know nothing.
        self.fewest, self.most = self._share(self.posterior), self._share(self.prior)
        if own and self.sample.any():
            self._heed_sample(own)
        elif not self.pairs.any():
            self._raise_odds(1 + (MOST_ODDS - 1) * min(max(self.fewest - CLEAN, 0) / (DIRTY - CLEAN), 1))
        if self.pairs.any():
            self._heed_pairs(scores, own)
        self._conclude()

    def of_table(self, probabilities: Tensor) -> Tensor:
        """The probabilities for each row of the doubtful table, where trusted rows are certain."""
        return torch.where(self.trusted[:, None], self.targets, probabilities)[self.place]

    def _models_of_distinct_rows(self, data: Dataset) -> Models:
        features, classes, twins = torch.from_numpy(data.features), data.classes, torch.tensor(data.twins)
        self.written, truth, former = map(torch.tensor, (classes.given, classes.trusted, classes.former))
        compact, count, found = compress(features, self.seed), len(twins), twins >= 0
        of_trusted = originals(compact[count:], truth, self.seed) + count
        of_table = originals(compact[:count], self.written, self.seed)
        of_table[found] = of_trusted[twins[found]]
        seen, place = torch.cat([of_table, of_trusted]).unique(return_inverse=True)
        compact, self.place, self.trusted = compact[seen], place[:count], seen >= count
        unknown = torch.full((count,), -1)
        self.truth, self.former = (torch.cat([unknown, labels])[seen] for labels in (truth, former))
        self.given = torch.full_like(seen, -1).index_put_((self.place,), self.written)
        return Models(compact, features[:, : data.plain_features], seen, self.seed)

    def _sort_trusted_rows(self, scores: Tensor) -> None:
        rest, lead = ~self.trusted & (self.given >= 0), leads(scores, self.given)
        self.confidence = leads(scores, scores.argmax(dim=1))

        def p_value(rows: Tensor, values: Tensor) -> float:
            return ks_2samp(values[rows], values[rest], method="asymp").pvalue if rows.any() else 0.0

        twins = self.trusted & (self.given >= 0) & (self.former < 0)
        #: Rows of the table that all agree with their check, and so may have been corrected in the table.
        self.agreeing = twins & (self.given == self.truth)[twins].all()
        # A random sample as it stood is like the other rows, and does not crowd the head of the ranking.
        crowding = self.agreeing[lead.argsort()[:10]].float().mean() - self.agreeing.float().mean()
        likeness = min(p_value(self.agreeing, lead), p_value(self.agreeing, self.given))
        self.look_uncorrected = likeness > 0.1 and crowding < 0.35
        self.given = self.former.where((self.former >= 0) | self.agreeing, self.given)
        self.pairs, unpaired = self.trusted & (self.given >= 0), self.trusted & (self.given < 0)
        self.sample = unpaired & bool(p_value(unpaired, self.confidence) > 0.01)
        # A review from the top of a ranking never reaches the less suspect half.
        low_ranked = int((leads(scores, self.given)[self.pairs] > lead[rest].median()).sum())
        self.random_pairs = 2 * low_ranked if low_ranked >= 5 else 0

    def _fit(self, scores: list[Tensor], slips: bool = True) -> NoiseModel:
        truth = self.truth.where(self.pairs | self.sample, -1)
        return NoiseModel(scores, self.given, truth, self.seed, slips)

    def _share(self, posterior: Tensor) -> float:
        return 1 - float(self.of_table(posterior)[self.written >= 0, self.written[self.written >= 0]].mean())

    def _error_rate(self, probabilities: Tensor, rows: Tensor) -> tuple[float, float]:
        """How often these rows' labels are missed, at the table's class shares; and the standard error."""
        labels = self.labels[rows]
        weights = self.posterior.mean(dim=0)[labels] / labels.bincount()[labels]
        weights /= weights.sum()
        count = 1 / float(weights.square().sum())
        error = (count * float(weights[probabilities[rows].argmax(dim=1) != labels].sum()) + 1) / (count + 2)
        return error, (error * (1 - error) / count) ** 0.5

    def _raise_odds(self, factor: float) -> None:
        disputed = self.as_given * (leads(self.prior, self.given) < 0)[:, None]
        self.posterior /= 1 + (factor - 1) * disputed
        self.posterior /= self.posterior.sum(dim=1, keepdim=True)

    def _heed_sample(self, own: list[Tensor]) -> None:
        """Test what the doubtful labels teach: is it too unsure for the sample, or plainly different?"""
        start, truth = (self.prior + 1e-3).log(), self.truth.where(self.sample, -1)
        (_, by_power, power), (corrected, gain, _) = (refit(start, truth, used, []) for used in ([], own))
        if power > 1 and by_power > max(HINT, LEAST_HINT_PER_ROW * int(self.sample.sum())):
            self._raise_odds(USUAL_ODDS)
        evidence = (gain - by_power) / max(LEAST_PER_ROW * int(self.sample.sum()) / PROOF, 1)
        # A model that misses few trusted rows, yet disputes many labels, shows that many are wrong.
        error, deviation = self._error_rate(corrected, self.sample)
        guesses, labelled = corrected.argmax(dim=1)[self.place], self.written >= 0
        disputed = float((guesses != self.written)[labelled].float().mean())
        least, self.most = (disputed - error) / (1 - error), self._share(corrected)
        if (missed := (least - self._share(self.posterior)) * (1 - error)) > LEAST_SHARE:
            variance = deviation**2 + disputed * (1 - disputed) / len(guesses)
            evidence = max(evidence, missed**2 / variance / 2)
        if evidence > PROOF:
            # No row shows how much the labels still know: as much as if slips were random, or nothing.
            cautious = self._fit(own).posterior(self.given)
            self.systematic, self.fewest = True, max(self._share(cautious), min(least, self.most))
            weight = CAUTION * (self.most - self.fewest) / (self.most - self._share(cautious) or 1)
            self.prior, self.posterior = corrected, corrected.lerp(cautious, weight)

    def _heed_pairs(self, scores: list[Tensor], own: list[Tensor]) -> None:
        """Fit the posterior to the pairs. Mistakes are systematic if the trusted rows' models are needed."""
        truth, signed = self.truth.where(self.pairs, -1), [2 * self.as_given, *scores]
        self.posterior = refit((self.posterior + 1e-4).log(), truth, own, signed)[0]
        helped, plain = (refit(4 * self.as_given, truth, used, [])[1] for used in (scores + own, scores))
        self.systematic |= helped - plain > max(PROOF, LEAST_PER_ROW * int(self.pairs.sum()))

    def _conclude(self) -> None:
        known, share = self.sample if self.sample.any() else self.labels >= 0, self._share(self.posterior)
        #: How often the models predict the known labels, and how often the commonest class would.
        self.accuracy = float((self.prior.argmax(dim=1) == self.labels)[known].float().mean())
        self.commonest = float(self.labels[known].bincount().max() / known.sum())
        self.weak = 1 - self.accuracy > 0.8 * (1 - self.commonest)
        margin = 1.96 * self._error_rate(self.prior, known)[1]
        low, high = min(self.fewest, share) - margin, max(self.most, share) + margin
        # Agreement shows a clean table only if the rows look like the others, and no mistake was due.
        agreeing = int(self.agreeing.sum())
        if drawn := agreeing if self.look_uncorrected and share * agreeing < 5 else self.random_pairs:
            margin = 1.96 * ((share * (1 - share) + 2 / drawn) / drawn) ** 0.5
            low, high = share - margin, share + margin
        bounded = self.anchored or drawn > 0
        #: Whether the evidence supports an estimate.
        self.decided = share > max(high / 3, CLEAN) or (bounded and high < share + WIDE)
        self.interval = max(low, 0.0), min(high, 1.0) if self.decided or bounded else 1.0
