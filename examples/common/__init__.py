"""The parts that the example scripts share: flags, data, model loading, and the train-evaluate-report sequence."""
