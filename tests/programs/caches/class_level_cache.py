"""An empty dict on a class collects what its instances computed in a worker."""

from executor import Pool


class Geocoder:
    known = {}

    def locate(self, place):
        hit = place in self.known
        self.known[place] = len(place)
        return place, hit


with Pool(1) as pool:
    print([pool.submit(Geocoder().locate, place).result() for place in ("Rome", "Oslo", "Rome")])
print(Geocoder.known)
