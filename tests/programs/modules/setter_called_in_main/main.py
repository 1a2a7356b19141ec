"""What main() set through a module's setters holds in calls."""

import units

from executor import Pool


def main():
    units.use("feet")
    units.Format.digits = 1
    units.settings.suffix = " up"
    with Pool(2) as pool:
        print(list(pool.map(units.height, [1, 2])))


if __name__ == "__main__":
    main()
