import numpy as np

from fpfactory import Synthesizer
from fpfactory.matching.nbis import NbisBackend


def test_nbis_identifies_its_fingers_and_finds_about_as_many_minutiae_as_in_real_prints():
    """Real prints have 34 minutiae in an area of this size."""
    nbis = NbisBackend()
    samples = Synthesizer(generators="stylegan2-w20", impressions=2, seed=3).fingers(range(6))
    templates = [nbis.extract_template(sample.image, 250) for sample in samples]
    scores = np.array([nbis.compare_templates(probe, templates[1::2]) for probe in templates[::2]])
    assert (scores.argmax(1) == range(6)).all()
    assert np.median(scores.diagonal()) > 80 > 20 > np.median(scores)
    assert 17 < np.mean([nbis.count_minutiae(template) for template in templates]) < 68
