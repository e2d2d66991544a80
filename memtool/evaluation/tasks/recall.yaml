# Relations that training never sees: a test checks that every wording has a word that memtool/data/generated lacks.
# {S} and {P} are the subject and its possessive; `value` names the slot that is asked for. `near` holds prompts that
# share words with a relation, but that no memory bears on. `crowd` marks those with values enough for any number.
relations:
  - say: '{P} kayak bears the name {Made} | {S} christened a kayak {Made}'
    ask: 'Which name does {P} kayak bear? | What is written on {P} kayak?'
    near: 'How do you steer a kayak? | Which people first built kayaks?'
    value: Made
    crowd: true
  - say: '{P} padlock unlocks with {digits} | the combination on {P} padlock reads {digits}'
    ask: 'Which combination unlocks {P} padlock?'
    near: 'What happens inside a padlock when it unlocks? | How many combinations can three dials give?'
    value: digits
    crowd: true
  - say: '{S} honeymooned in {city} | {P} honeymoon was spent in {city}'
    ask: 'Where did {S} spend the honeymoon? | Where was {P} honeymoon?'
    near: 'Where does the word honeymoon originate? | How long is a typical honeymoon?'
    value: city
  - say: '{S} emigrated in {year} | {P} emigration happened in {year}'
    ask: 'When did {S} emigrate?'
    near: 'Why do people emigrate? | When did the Pilgrims emigrate?'
    value: year
  - say: '{Made} tuned {P} accordion'
    ask: 'Who tuned {P} accordion?'
    near: 'Why must an accordion be tuned? | Which music features the accordion?'
    value: Made
    crowd: true
  - say: '{Made} proofread {P} thesis'
    ask: 'Who proofread {P} thesis?'
    near: 'How long should a thesis be? | Why is it hard to proofread a page?'
    value: Made
    crowd: true
  - say: '{S} dyed a scarf {colour} | {P} scarf was dyed {colour}'
    ask: 'What shade did {S} dye the scarf?'
    near: 'What shade is a ripe tomato? | Which plants give a dye for wool?'
    value: colour
  - say: '{P} marathon bib showed {number} | {S} ran the marathon wearing bib {number}'
    ask: 'Which number was on {P} marathon bib?'
    near: 'How far is a marathon? | Why do marathon runners wear a bib?'
    value: number
  - say: '{S} smuggled {food} through customs | customs caught {O} smuggling {food}'
    ask: 'What did {S} smuggle through customs?'
    near: 'What do customs officers search for? | Why did sailors smuggle goods?'
    value: food
  - say: '{P} tattoo depicts one {noun} | {S} got a tattoo of one {noun}'
    ask: 'What does {P} tattoo depict?'
    near: 'Does a tattoo fade over time? | What does the Mona Lisa depict?'
    value: noun
  - say: '{P} cottage overlooks Lake {Made} | from {P} cottage you can see Lake {Made}'
    ask: 'Which lake does {P} cottage overlook?'
    near: 'Which lake is the deepest in the world? | What sets a cottage apart from a cabin?'
    value: Made
    crowd: true
  - say: '{city} staged {P} first exhibition'
    ask: 'Which place staged {P} first exhibition?'
    near: 'Which place staged the first modern Olympics? | What does a curator do for an exhibition?'
    value: city
  - say: '{P} parcel was stamped {letters}{number} | the stamp on {P} parcel read {letters}{number}'
    ask: 'What was stamped on {P} parcel?'
    near: 'How should a fragile parcel be wrapped? | Where does the stamp go on an envelope?'
    value: letters number
    crowd: true
  - say: '{S} apprenticed under {Made} | {P} apprenticeship was served under {Made}'
    ask: 'Under whom did {S} apprentice?'
    near: 'How many years does an apprenticeship last? | Under whom did Plato apprentice?'
    value: Made
    crowd: true
unrelated: >-
  Why do leaves fall in autumn? | Compose two lines of verse on rain. | How are volcanoes formed? |
  Convert five feet into inches. | Which gas do plants absorb? | Offer advice for a nervous speaker. |
  Summarise the rules of tennis. | Who composed the Four Seasons? | Good evening, nice to meet you. |
  Which animal is the fastest on land? | Why does bread go stale? | Spell the word necessary backwards.
