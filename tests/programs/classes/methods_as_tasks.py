"""Bound, static and class methods, a callable object and a nested class are submitted."""

from executor import Pool


class Pipeline:
    prefix = ">"

    class Result:
        def __init__(self, text):
            self.text = text

    def __init__(self, suffix):
        self.__suffix = suffix

    def __call__(self, text):
        return self.Result(text + self.__suffix)

    @staticmethod
    def clean(text):
        return text.strip()

    @classmethod
    def mark(cls, text):
        return cls.prefix + text

    def finish(self, text):
        return self(text).text

    def run(self, texts):
        with Pool(2) as pool:
            for step in (self.clean, self.mark, self.finish, self):
                texts = list(pool.map(step, texts))
        return texts


for result in Pipeline("!").run([" a ", "b "]):
    print(result.text, isinstance(result, Pipeline.Result), type(result).__qualname__)
