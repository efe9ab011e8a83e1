"""HC-SOINN as plain loops, one step of the method at a time. It shares no code with the package."""

import numpy as np
from scipy.cluster.hierarchy import fcluster
from scipy.cluster.hierarchy import linkage as link


def unit(vector):
    return vector / np.linalg.norm(vector)


def cosine(a, b):
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))


def slerp(v, z, rate):
    similarity = cosine(v, z)
    if abs(similarity) > 0.9995:
        return unit((1 - rate) * v + rate * z)
    angle = np.arccos(similarity)
    return (np.sin((1 - rate) * angle) * v + np.sin(rate * angle) * z) / np.sin(angle)


def cluster(features, k_init, linkage):
    """The rows of each cluster, in order of first member."""
    if k_init is None or len(features) <= k_init:
        return [[row] for row in range(len(features))]
    members = {}
    for row, group in enumerate(fcluster(link(features, linkage, metric="cosine"), k_init, "maxclust")):
        members.setdefault(group, []).append(row)
    return list(members.values())


def build(features, k_init=60, age_max=20, passes=1, prune_degree=1, refinement="guarded", linkage="average"):
    """The mean, the unit nodes, the raw nodes and the sorted edges of one class."""
    features = np.asarray(features, dtype=np.float64)
    directions = np.array([unit(z) for z in features])
    groups = cluster(features, k_init, linkage)
    v = {i: unit(directions[rows].mean(axis=0)) for i, rows in enumerate(groups)}
    r = {i: features[rows].mean(axis=0) for i, rows in enumerate(groups)}
    ages = {}
    clusters = {i: (v[i], r[i], len(rows)) for i, rows in enumerate(groups)}
    if refinement in ("published", "guarded") and len(v) >= 2:
        refine_as_published(v, r, ages, age_max, passes, prune_degree)
    if refinement == "guarded":
        put_back_modes(v, r, ages, clusters, len(features))
    if refinement == "printed" and len(v) >= 2:
        refine_as_printed(v, r, ages, list(zip(directions, features, strict=True)), age_max, passes)
    kept = list(v)
    edges = sorted(sorted(kept.index(i) for i in edge) for edge in ages)
    return features.mean(axis=0), np.array([v[i] for i in kept]), np.array([r[i] for i in kept]), edges


def refine_as_published(v, r, ages, age_max, passes, prune_degree):
    signals = [(v[i], r[i]) for i in v]
    for i in v:
        ages[frozenset((i, nearest_other(v, i)))] = 0
    generator = np.random.RandomState(0)
    for p in range(passes):
        for t, index in enumerate(generator.permutation(len(signals)), start=1):
            s1, s2 = ranked(v, signals[index][0])[:2]
            ages.setdefault(frozenset((s1, s2)), 0)
            for j in neighbours(ages, s1):
                ages[frozenset((s1, j))] += 1
            cut_old_edges(ages, age_max)
            move(v, r, ages, s1, signals[index], 1 / (t + p * len(signals) + 1))
        doomed = [i for i in v if len(neighbours(ages, i)) <= prune_degree]
        if doomed and len(v) - len(doomed) >= 2:
            delete(v, r, ages, doomed)
            for i in v:
                if not neighbours(ages, i):
                    ages[frozenset((i, nearest_other(v, i)))] = 0
    delete_isolated(v, r, ages)


def put_back_modes(v, r, ages, clusters, n_samples):
    while deleted := {i: each for i, each in clusters.items() if i not in v}:
        nearest = {i: max(cosine(z, node) for node in v.values()) for i, (z, _, _) in deleted.items()}
        served = {
            i: sum(size for j, (z, _, size) in deleted.items() if cosine(z, candidate) > nearest[j] + 1e-6)
            for i, (candidate, _, _) in deleted.items()
        }
        best = max(deleted, key=lambda i: (served[i], deleted[i][2]))
        if served[best] < n_samples / 20:
            return
        ages[frozenset((best, ranked(v, deleted[best][0])[0]))] = 0
        v[best], r[best], _ = deleted[best]


def refine_as_printed(v, r, ages, signals, age_max, passes):
    generator = np.random.RandomState(0)
    for p in range(passes):
        for t, index in enumerate(generator.permutation(len(signals)), start=1):
            s1, s2 = ranked(v, signals[index][0])[:2]
            ages[frozenset((s1, s2))] = 0
            for j in neighbours(ages, s1):
                ages[frozenset((s1, j))] += 1
            move(v, r, ages, s1, signals[index], 1 / (t + p * len(signals) + 1))
            cut_old_edges(ages, age_max)
        delete_isolated(v, r, ages)


def ranked(v, z):
    return sorted(v, key=lambda i: -cosine(v[i], z))


def nearest_other(v, i):
    return next(j for j in ranked(v, v[i]) if j != i)


def neighbours(ages, i):
    return [j for edge in ages if i in edge for j in edge if j != i]


def cut_old_edges(ages, age_max):
    for edge in [edge for edge, age in ages.items() if age > age_max]:
        del ages[edge]


def move(v, r, ages, winner, signal, rate):
    for i, step in [(winner, rate)] + [(j, rate / 100) for j in neighbours(ages, winner)]:
        v[i] = slerp(v[i], signal[0], step)
        r[i] = r[i] + step * (signal[1] - r[i])


def delete(v, r, ages, doomed):
    for i in doomed:
        for j in neighbours(ages, i):
            del ages[frozenset((i, j))]
        del v[i], r[i]


def delete_isolated(v, r, ages):
    if ages:
        delete(v, r, ages, [i for i in v if not neighbours(ages, i)])


def score(x, mean, nodes, alpha=0.5):
    """Eq. 7 for one query and one class."""
    return alpha * cosine(x, mean) + (1 - alpha) * max(cosine(x, node) for node in nodes)
