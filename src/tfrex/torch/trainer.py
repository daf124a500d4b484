"""A Hugging Face Trainer that takes Loaders in place of datasets."""

import transformers

from tfrex.torch.loader import Loader


class Trainer(transformers.Trainer):
    """`transformers.Trainer` whose `train_dataset`, `eval_dataset` and `test_dataset` are `tfrex.torch.Loader`s."""

    def get_train_dataloader(self) -> Loader:
        return _validate_loader("train_dataset", self.train_dataset)

    def get_eval_dataloader(self, eval_dataset: Loader | str | None = None) -> Loader:
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict):
            eval_dataset = self.eval_dataset[eval_dataset]
        return _validate_loader("eval_dataset", self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Loader) -> Loader:
        return _validate_loader("test_dataset", test_dataset)


def _validate_loader(parameter: str, value: object) -> Loader:
    if not isinstance(value, Loader):
        raise TypeError(f"{parameter} must be a tfrex.torch.Loader, found {type(value).__name__}")
    return value
