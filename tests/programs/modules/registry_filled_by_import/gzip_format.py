import formats

formats.SUFFIXES.append("gz")
