class Report:
    def unit(self):
        return "C"


def fetch(city):
    return 0


def forecast(city):
    return f"{fetch(city)} {Report().unit()}"
