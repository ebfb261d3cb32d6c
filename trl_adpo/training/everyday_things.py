"""What a CLIP or SigLIP chooses among in training when neither the user nor the data gives it texts."""

_WORDS = """
man woman child baby crowd soldier cook musician athlete dancer cyclist skier surfer bride hand face
dog puppy cat horse cow sheep goat pig rabbit mouse squirrel hedgehog fox wolf bear deer antelope camel elephant
giraffe zebra lion tiger leopard monkey gorilla panda kangaroo otter seal whale dolphin shark goldfish trout stingray
jellyfish starfish crab lobster snail worm spider scorpion ant bee beetle butterfly dragonfly grasshopper fly frog
salamander lizard snake turtle crocodile chicken duck goose swan gull heron flamingo penguin eagle owl parrot pigeon
sparrow crow peacock ostrich hummingbird
tree palm cactus fern rose daisy sunflower tulip mushroom leaf forest meadow field garden desert beach cliff cave
mountain volcano glacier valley river lake waterfall ocean reef cloud sunset moon fire rock
apple banana orange lemon strawberry grape pineapple melon tomato pepper cucumber broccoli carrot potato cabbage
pumpkin corn nut bread sandwich burger pizza pasta soup salad steak sausage sushi egg cheese cake doughnut biscuit
dessert coffee wine beer
car taxi truck van bus tram train tractor bulldozer ambulance motorcycle scooter bicycle cart sled tank airplane
helicopter balloon parachute rocket canoe sailboat speedboat ship submarine wheel engine
house cottage barn castle palace church temple mosque tower lighthouse skyscraper factory greenhouse tent stadium
theatre library shop market restaurant station bridge dam pier harbour road street tunnel fence gate wall roof
staircase door window fountain statue playground sign
kitchen bedroom bathroom office classroom bed crib sofa chair bench table desk shelf wardrobe lamp candle mirror
curtain carpet pillow blanket towel toilet bathtub sink stove fridge toaster kettle pan pot bowl plate cup glass
bottle jar vase spoon knife basket bucket barrel box broom fan radiator clock
television computer laptop keyboard printer phone camera radio speaker headphones microphone microscope telescope
robot switch cable hammer screwdriver drill saw shovel ladder scissors nail chain rope lock key scale syringe pill
pen book newspaper envelope map coin flag painting drawing cartoon diagram chart logo document screenshot
shirt sweater coat suit dress skirt jeans swimsuit uniform tie scarf glove sock shoe boot sandal hat helmet mask wig
sunglasses watch necklace ring handbag backpack suitcase wallet umbrella lipstick
guitar violin piano drum trumpet flute accordion bell ball racket skateboard kite dumbbell doll puzzle chessboard
sword shield rifle cannon
"""
EVERYDAY_THINGS = _WORDS.split()
