"""Recognizes the dates and times that a spreadsheet writes in place of a key such as `3-4` or `MAR24`."""

import re

# From Unicode CLDR, for languages in Latin script. A name with other characters than ASCII is never a valid key.
_MONTH_NAMES_TEXT = """
abe abendua abr abril abu abuztua ago agost agosti agosto agu agustus aib api apirila apr aprel april aprile aprili
aprilie aprill ara aug august augusta augusti augusts augustus augusztus avg avgust avq avqust avr avril awst aww
awwissu aza azaroa bal balandis beal bealtaine chw chwef chwefror cze czerwca czerwiec dec decembar december decembra
decembrie decembris decembro dek dekabr des desemba desember desembre dets detsember dez dezember dezembro dhj dhjetor
dic dicembre diciembre dis disember disyembre dub duben dubna ean ebr ebrill eka ekaina eki ekim elo elokuu elokuuta ene
enero eyl feabh feabhra feb febbraio febr febreiro febrer febrero februar februari februarie february fev fevereiro
fevral fra frar geg gen gener gennaio giu giugno gor gorff gorffennaf gru grudnia gruod gruodis gush gusht haz haziran
helmi helmikuu helmikuuta huhti huhtikuu huhtikuuta hul hulyo hun hunyo hyd hydref ian ianuarie ion ionawr ira iraila
iul iulie iun iunie iyl iyn iyul iyun jaan jaanuar jan janar janeiro jannar januar januari januarie january janv janvier
joulu joulukuu joulukuuta juil juill juillet juin jul julai julho juli julie julij julio juliol july jun june junho juni
junie junij junio juny juuli juuni kas kol kolovoz kolovoza korr korrik kov kovas kovo kwi kwietnia lapkr lapkritis led
leden ledna liep liepa liepos lip lipanj lipca lipiec lipnja lis listopad listopada listopadu loka lokakuu lokakuuta lug
luglio lul lulju lut lutego luty maa maalis maaliskuu maaliskuuta maart mac machi mag maggio mai maiatza maig maijs maio
maj maja mar marca march marec maret marras marraskuu marraskuuta mars marso mart martie marts martxoa marzec marzo
marzu maw mawrth may mayo medi mee meh mehefin mei meith meitheamh mej mejju mrt mrz nis nisan nob nobyembre noiembrie
noll nollaig nov novemba novembar november novembra novembre novembris novembro novembru noviembre noy noyabr oca ocak
oct october octobre octombrie octubre ogo ogos okt oktabr oktoba oktobar oktober oktobris oktoober oktubre oktyabr ots
otsaila ott ottobre ottubru out outubro peb pebrero pri prill pro prosinac prosinca prosince prosinec qer qershor rhag
rhagfyr rugp rugs ruj rujan rujna samh samhain saus sausio sausis sen sentabr sentyabr sep sept septemba septembar
september septembra septembre septembrie septembris septiembre set setembre setembro settembre settembru setyembre shk
shkurt sht shtator sie sierpnia sij spal spalio spalis srp srpanj srpen srpna srpnja stu studeni studenoga sty stycznia
svi svibanj svibnja syys syyskuu syyskuuta szept szeptember tach tachwedd tammi tammikuu tammikuuta tem temmuz tet tetor
touko toukokuu toukokuuta tra travanj travnja urr urria urt urtarrila uzt uztaila vas vasario vasaris veebr veebruar
velj wrz xan xaneiro xul xullo yan yanvar
"""
_MONTH_NAMES = frozenset(_MONTH_NAMES_TEXT.split())

_DAY = r"(?:0?[1-9]|[12][0-9]|3[01])"
_MONTH = r"(?:0?[1-9]|1[0-2])"
# Up to 2599 for the Buddhist calendar, and from 1300 for the Hijri calendars.
_FULL_YEAR = r"(?:1[3-9]|2[0-5])[0-9]{2}"
_YEAR = rf"(?:{_FULL_YEAR}|[0-9]{{2}})"
_SEPARATOR = r"(?:[-/]|\. ?)"
_WORD_SEPARATOR = r"(?:[.,]?[-/ ]|\.| de | of )"
_NAME = r"(?P<month_name>[a-z]{3,})"
_WEEKDAY = r"(?:[a-z-]+\.?, |(?:mon|tue|wed|thu|fri|sat|sun)[a-z]* )?"
_TIME = (
    r"(?:[0-9]{1,2}|[0-9]{1,4}:[0-5][0-9]):[0-5][0-9](?:[.,][0-9]+)?(?: ?[ap]\.? ?m\.?)?(?:z|[-+][0-9]{2}:?[0-9]{2})?"
)

_DATE_FORMS = (
    rf"(?:{_DAY}{_SEPARATOR}{_MONTH}|{_MONTH}{_SEPARATOR}{_DAY}){_SEPARATOR}{_YEAR}",
    rf"{_YEAR}{_SEPARATOR}{_MONTH}{_SEPARATOR}{_DAY}",
    rf"{_DAY}/{_MONTH}|{_MONTH}/{_DAY}|{_DAY}\. ?{_MONTH}\.",
    rf"{_DAY}(?:st|nd|rd|th|er)?{_WORD_SEPARATOR}{_NAME}(?:{_WORD_SEPARATOR}{_YEAR})?",
    rf"{_NAME}{_WORD_SEPARATOR}(?:{_YEAR}|{_DAY}{_WORD_SEPARATOR}{_YEAR})",
    rf"{_NAME}\.? {_DAY}",
    rf"{_YEAR}{_WORD_SEPARATOR}{_NAME}(?:{_WORD_SEPARATOR}{_DAY})?",
)
_DATE_PATTERNS = [re.compile(rf"{_WEEKDAY}(?:{form})\.?(?:(?:,? |t){_TIME})?") for form in _DATE_FORMS]
_is_time = re.compile(_TIME).fullmatch


def is_date_or_time(key: str) -> bool:
    """Return whether the whole of `key` is a date or a time, in any order of day, month and year."""
    text = key.lower()
    for pattern in _DATE_PATTERNS:
        if (match := pattern.fullmatch(text)) and (
            "month_name" not in pattern.groupindex or match["month_name"] in _MONTH_NAMES
        ):
            return True
    return bool(_is_time(text))
