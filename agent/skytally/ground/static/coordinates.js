// The coordinate format of every position on the page: this browser's choice, or else the station's.

import { store } from "./api.js";

export const getCoordinateFormat = () => localStorage.coordinateFormat ?? store.settings.coordinate_format;
export const setCoordinateFormat = (format) => (localStorage.coordinateFormat = format);

// `texts` is one position in every format, from the station's `format_position`.
export const formatPosition = (texts) => texts[getCoordinateFormat()] ?? texts.dd;
