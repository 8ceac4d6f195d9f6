/** The controls that choose which lines are shown. */

import { type Filter, type Sizes, STDERR, STDOUT, TRACE } from '../protocol';
import { element, isPressed, setText, toggleButton } from './dom';
import { inOrder, labelOf, resolve, SelectorError } from './selector';
import type { Line } from './store';

export const NO_FILTER: Filter = { ranks: null, level: 0, stream: null, cell: null, text: '', isRegex: false };

const LEVELS = { 0: 'All levels', 20: 'Info and up', 30: 'Warnings and up', 40: 'Errors and up' };
const STREAMS = { 0: 'All streams', [STDOUT]: 'stdout', [STDERR]: 'stderr', [TRACE]: 'Log only' };

export class FilterBar {
  /** The last one that was valid. */
  filter = NO_FILTER;
  passes: (line: Line) => boolean = () => true;
  readonly problem = element('div', 'monarch-problem', { role: 'alert', hidden: true });
  readonly node: HTMLElement;
  private readonly text = input('Filter text', 'Filter');
  private readonly regex = toggleButton('.*', 'Use a regular expression, in which case matters', () => this.read());
  private readonly ranks = input('Filter ranks', 'Ranks');
  private readonly level: HTMLSelectElement;
  private readonly stream = select('Filter streams', STREAMS);
  private readonly cell = element('button', 'monarch-chip', { type: 'button', title: 'Show every cell' });
  private cellNumber: number | null;

  constructor(
    private readonly sizes: Sizes,
    initial: Filter,
    private readonly onChange: () => void,
  ) {
    this.level = select('Filter levels', { [initial.level]: `Level ${initial.level} and up`, ...LEVELS });
    this.level.value = String(initial.level);
    this.text.value = initial.text;
    this.regex.ariaPressed = String(initial.isRegex);
    this.ranks.value = labelOf(initial.ranks ?? []);
    this.ranks.title = 'Such as 2, 0-3,6, 0:8:2 or hosts=1, gpus=(0,2)';
    this.cellNumber = initial.cell;
    this.cell.textContent = `Cell ${initial.cell} ×`;
    this.cell.onclick = () => {
      this.cellNumber = null;
      this.read();
    };
    const search = element('div', 'monarch-field monarch-search', {}, this.text, this.regex);
    const ranks = element('div', 'monarch-field monarch-ranks', {}, this.ranks);
    this.node = element('div', 'monarch-filters', {}, search, ranks, this.level, this.stream, this.cell);
    this.node.oninput = () => this.read();
    this.parse();
  }

  /** Show only this rank, or all again if that is so already. With `adds`, the others stay as they are. */
  toggleRank(rank: number, adds: boolean): void {
    const shown = this.filter.ranks ?? [];
    const ranks = new Set(adds || shown.length === 1 ? shown.filter(each => adds || each === rank) : []);
    if (!ranks.delete(rank)) {
      ranks.add(rank);
    }
    this.ranks.value = labelOf(inOrder(ranks));
    this.read();
  }

  private read(): void {
    this.parse();
    this.onChange();
  }

  private parse(): void {
    this.cell.hidden = this.cellNumber === null;
    this.ranks.ariaInvalid = this.text.ariaInvalid = null;
    try {
      const filter = {
        ranks: this.ranks.value.trim() ? resolve(this.ranks.value, this.sizes) : null,
        level: Number(this.level.value),
        stream: Number(this.stream.value) || null,
        cell: this.cellNumber,
        text: this.text.value,
        isRegex: isPressed(this.regex),
      };
      this.passes = testFor(filter);
      this.filter = filter;
      this.problem.hidden = true;
    } catch (error) {
      if (!(error instanceof SelectorError || error instanceof SyntaxError)) {
        throw error;
      }
      (error instanceof SelectorError ? this.ranks : this.text).ariaInvalid = 'true';
      setText(this.problem, error.message);
      this.problem.hidden = false;
    }
  }
}

function testFor({ ranks, level, stream, cell, text, isRegex }: Filter): (line: Line) => boolean {
  const chosen = ranks && new Set(ranks);
  const pattern = isRegex ? fromPython(text) : new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&'), 'i');
  return ({ source, plain }) =>
    source.level >= level &&
    (stream === null || source.stream === stream) &&
    (cell === null || source.cell === cell) &&
    (!chosen || source.ranks.some(rank => rank < 0 || chosen.has(rank))) &&
    (!text || pattern.test(plain));
}

/** A pattern may come from `--grep`, so Python's spellings of flags and named groups are taken too. */
function fromPython(pattern: string): RegExp {
  const [, flags, rest] = /^(?:\(\?([ims]+)\))?(.*)$/s.exec(pattern)!;
  const spellings: Record<string, string> = { '(?P<': '(?<', '\\A': '^', '\\Z': '$' };
  return new RegExp(
    rest.replace(/\\.|\(\?P</g, found => spellings[found] ?? found),
    flags,
  );
}

function input(ariaLabel: string, placeholder: string): HTMLInputElement {
  return element('input', '', { type: 'text', ariaLabel, placeholder, spellcheck: false, autocomplete: 'off' });
}

function select(ariaLabel: string, choices: Record<number, string>): HTMLSelectElement {
  const options = Object.entries(choices).map(([value, text]) => element('option', '', { value }, text));
  return element('select', 'monarch-field', { ariaLabel }, ...options);
}
