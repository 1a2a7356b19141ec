// A job's stderr and stdout, from their ends, for any attempt.

import { change, here } from "./address.js";
import { bytesOf, download } from "./api.js";
import { $, choices, fill, isSelected, size } from "./dom.js";
import { AGAIN, OVER, refresh } from "./polls.js";
import { Screen } from "./terminal.js";

const FIRST_BYTES = 64 << 10;
const MOST_BYTES = 4 << 20;
const BYTES_A_ROW = 16; // so short that the bytes are what limits a real log

export function output(get, id) {
  $("#attempt").addEventListener("change", ({ target }) => change({ attempt: target.value }));
  return ["stderr", "stdout"].map((stream) => [follower(get, id, stream), 500]);
}

export function offerAttempts(count) {
  const earlier = [...Array(Math.max(0, count)).keys()].map((at) => [at + 1, at + 1]).slice(-1000);
  $("#attempts").hidden = count < 2;
  choices($("#attempt"), [["", "the latest"], ...earlier], here().query.get("attempt") ?? "");
}

function follower(get, id, stream) {
  const [box, earlier] = [$(`#${stream}`), $(`#${stream}-earlier`)];
  let [last, offset, attempt, first, screen, basis] = [FIRST_BYTES, 0, 0, 0, null, null];
  earlier.addEventListener("click", () => {
    last *= 8;
    refresh();
  });

  return async () => {
    const chosen = Number(here().query.get("attempt"));
    const wanted = `${chosen} ${last}`;
    if (basis !== wanted) [offset, attempt] = [0, chosen];
    const route = `jobs/${id}/output/${stream}`;
    const place = `offset=${offset}&attempt=${attempt}&only=${chosen > 0}`;
    const piece = await get(`${route}?${place}&last=${last}`);
    let bytes = bytesOf(piece.data);
    const end = piece.offset + bytes.length;
    if (basis !== wanted || piece.attempt !== attempt || piece.offset !== offset) {
      if (basis === wanted && isSelected(box)) return null;
      [screen, first, basis] = [new Screen(box, last / BYTES_A_ROW), piece.offset, wanted];
      const cut = first
        ? bytes.subarray(0, 1000).findIndex((byte) => byte === 10 || byte === 13)
        : -1;
      bytes = bytes.subarray(cut + 1); // it begins in the middle of a line
    }
    [offset, attempt] = [end, piece.attempt];
    await screen.write(bytes);
    const isCut = first > 0 || screen.isCut;
    fill($(`#${stream}-note`), isCut && `The end of ${size(offset)}.`);
    earlier.hidden = !isCut || last >= MOST_BYTES;
    $(`#${stream}-download`).href = download(`${route}/download?attempt=${attempt}`);
    $(`#${stream}-download`).hidden = !offset;
    if (piece.final) return piece.data ? AGAIN : OVER;
    return bytes.length >= FIRST_BYTES * 2 ? AGAIN : null;
  };
}
