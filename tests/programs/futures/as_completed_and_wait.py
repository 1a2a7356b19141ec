"""as_completed and wait work over a dict of futures."""

from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, as_completed, wait

from executor import Pool


def parse(text):
    return int(text)


with Pool(2) as pool:
    texts = {pool.submit(parse, text): text for text in ("1", "x", "3")}
    done, _ = wait(texts, return_when=FIRST_EXCEPTION)
    print([texts[future] for future in done if future.exception()])
    print(sorted((texts[future], future.exception() is None) for future in as_completed(texts)))
    pending, total = {pool.submit(parse, "4")}, 0
    while pending:
        done, pending = wait(pending, return_when=FIRST_COMPLETED)
        for future in done:
            total += future.result()
            if future.result():
                pending.add(pool.submit(parse, str(future.result() - 1)))
    print(total)
